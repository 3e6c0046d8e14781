"""Named stretches of the program."""

import functools
import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter_ns
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from torchblame.record.compat import never_compile
from torchblame.record.observer import Observer
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, SpanKind

F = TypeVar("F", bound=Callable[..., Any])


class Target(NamedTuple):
    observer: Observer
    rows: Rows


_target: Target | None = None  # set while steps are observed


def send_to(target: Target | None) -> None:
    global _target
    _target = target


class Span:
    """One running region. It shares nothing with any other, and any thread may stop it."""

    __slots__ = ("_name", "_stack", "_starts", "_target", "_thread")

    @never_compile
    def __init__(self, name: str) -> None:
        self._name = name
        self._target = target = _target
        self._stack = target.observer.stack() if target else NONE
        self._thread = threading.get_native_id() if target else NONE
        self._starts = [perf_counter_ns()]

    @never_compile
    def stop(self) -> None:
        """Only the first call counts."""
        target = self._target or _target
        try:
            start_ns = self._starts.pop()
        except IndexError:
            return
        if target:
            length_ns = perf_counter_ns() - start_ns
            thread = threading.get_native_id() if self._thread == NONE else self._thread
            name = target.observer.name(self._name)
            row = (thread, SpanKind.REGION, name, start_ns, length_ns, self._stack, NONE)
            target.rows["spans"].append(row)


# Per thread and per asyncio task, so one `region` object may be entered from many at once.
_entered: ContextVar[tuple[tuple["region", Span], ...]] = ContextVar("regions", default=())


class region:
    """Times a stretch of code under a name: as a context manager, a decorator, or with `start()`.

    Inside code that torch.compile traces it does nothing, so the graph stays as it is.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'name must be a string, as in region("load"), not {name!r}')
        self._name = name

    def start(self) -> Span:
        return Span(self._name)

    @never_compile
    def __enter__(self) -> Self:
        if not is_dynamo_compiling():
            _entered.set((*_entered.get(), (self, Span(self._name))))
        return self

    @never_compile
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if is_dynamo_compiling():
            return
        entered = _entered.get()
        # Not always the last: a generator may be suspended inside another region.
        for index in range(len(entered) - 1, -1, -1):
            if entered[index][0] is self:
                entered[index][1].stop()
                _entered.set(entered[:index] + entered[index + 1 :])
                return

    def __call__(self, function: F) -> F:
        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        wrapper = timed_coroutine if inspect.iscoroutinefunction(function) else timed
        return cast(F, functools.wraps(function)(wrapper))
