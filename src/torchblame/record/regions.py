"""Named stretches of the program."""

import contextlib
import functools
import inspect
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from time import perf_counter_ns
from typing import Any, NamedTuple, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from torchblame.record.device.nvtx import Nvtx, open_nvtx
from torchblame.record.hooking.compat import never_compile, traced_call_opens_with
from torchblame.record.parts import Part, PartContext
from torchblame.record.protocols import Naming
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, SpanKind

F = TypeVar("F", bound=Callable[..., Any])


class Target(NamedTuple):
    observer: Naming
    rows: Rows
    nvtx: Nvtx | None = None


_target: Target | None = None  # set while steps are observed
_latest: Target | None = None  # set until the recording ends
_windows = 0  # a count, so that a region can tell whether one began while it ran


def send_to(target: Target | None) -> None:
    global _target, _latest, _windows
    if target:
        _latest = target
        _windows += 1
    _target = target


def stop_sending() -> None:
    global _target, _latest
    _target = _latest = None


class RegionSwitch(Part):
    """Regions, and the NVTX ranges that go with them, are followed only inside windows."""

    def __init__(self, context: PartContext) -> None:
        nvtx = open_nvtx(context.rows, context.meta.recorder) if context.settings.nvtx else None
        self._target = Target(context.observer, context.rows, nvtx)

    def window_opened(self) -> None:
        self._switch(True)

    def window_closed(self) -> None:
        self._switch(False)

    def close(self) -> None:
        self._switch(False)
        stop_sending()

    def _switch(self, on: bool) -> None:
        send_to(self._target if on else None)
        if self._target.nvtx:
            self._target.nvtx.switch(on)


# When a region began, the count of windows then, and, inside one: the target, thread, stack and
# NVTX range.
_Beginning = tuple[int, int, tuple[Target, int, int, int] | None]


@never_compile
def _begin(name: str) -> _Beginning:
    windows, target = _windows, _target
    place = None
    if target:
        marked = target.nvtx.begin_region(name) if target.nvtx else NONE
        place = (target, threading.get_native_id(), target.observer.stack(), marked)
    return perf_counter_ns(), windows, place


@never_compile
def _end(name: str, beginning: _Beginning) -> None:
    start_ns, windows, place = beginning
    if place and place[0].nvtx:
        place[0].nvtx.end_region(place[3])
    if (place is None and windows == _windows) or not (target := _latest):
        return
    length_ns = perf_counter_ns() - start_ns
    thread, stack = threading.get_native_id(), NONE
    if place and place[0].rows is target.rows:  # a stack's id means nothing to another recording
        _, thread, stack, _ = place
    row = (thread, SpanKind.REGION, target.observer.name(name), start_ns, length_ns, stack, NONE)
    target.rows["spans"].append(row)


class Span:
    """One running region. It shares nothing with any other, and any thread may stop it."""

    @never_compile
    def __init__(self, name: str) -> None:
        self._name = name
        self._unstopped = {} if is_dynamo_compiling() else {name: _begin(name)}

    @never_compile
    def stop(self) -> None:
        """Only the first call counts."""
        if not is_dynamo_compiling() and (beginning := self._unstopped.pop(self._name, None)):
            _end(self._name, beginning)


# Per thread and per asyncio task, so one `Region` may be entered from many at once.
_entered: ContextVar[tuple[tuple["Region", _Beginning], ...]] = ContextVar("regions", default=())


class Region:
    @never_compile
    def __init__(self, name: str) -> None:
        self._name = name

    @never_compile
    def start(self) -> Span:
        return Span(self._name)

    @never_compile
    def __enter__(self) -> None:
        # In this order, or compiled code would be guarded on `_latest`.
        if not is_dynamo_compiling() and _latest:
            _entered.set((*_entered.get(), (self, _begin(self._name))))

    @never_compile
    def __exit__(self, *_exception: object) -> None:
        if is_dynamo_compiling() or not (entered := _entered.get()):
            return
        index = len(entered) - 1
        # Not always the last: a generator may be suspended inside another region.
        while index >= 0 and entered[index][0] is not self:
            index -= 1
        if index >= 0:
            _end(self._name, entered[index][1])
            _entered.set(entered[:index] + entered[index + 1 :])

    def __call__(self, function: F) -> F:
        """A generator is timed while it runs: each resumption is one call."""
        if inspect.isclass(function) or not callable(function):
            raise TypeError(f"a region decorates a function, not {function!r}")
        if isinstance(function, staticmethod):
            return cast(F, staticmethod(self(function.__func__)))
        wrapper = _wrapper(self._name, function)
        # Dynamo keeps its graphs on the code object, and only a few on each.
        wrapper.__code__ = wrapper.__code__.replace()
        return cast(F, functools.wraps(function)(wrapper))


@never_compile
def region(name: str) -> Region:
    """Times a stretch of code under a name: as a context manager, a decorator, or with `start()`.

    Inside code that torch.compile traces it does nothing, so the graphs stay as they are.
    """
    if not isinstance(name, str):
        raise TypeError(f'name must be a string, as in region("load"), not {name!r}')
    if is_dynamo_compiling() and traced_call_opens_with():
        # At a graph break under a context manager it doesn't know, Dynamo gives up the function.
        return contextlib.nullcontext()  # type: ignore[return-value]
    return Region(name)


def _wrapper(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Of the same kind as `function`, since callers ask `inspect` what that is."""

    def timed(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not _latest:
            return function(*args, **kwargs)
        beginning = _begin(name)
        try:
            return function(*args, **kwargs)
        finally:
            _end(name, beginning)

    async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
        with Region(name):
            return await function(*args, **kwargs)

    def timed_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume, passed = generator.send, [None]
        while True:
            # Through a list, so that no variable here keeps a batch alive.
            try:
                with Region(name):
                    passed.append(resume(passed.pop()))
            except StopIteration as stop:
                return stop.value
            try:
                passed.append((yield passed.pop()))
                resume = generator.send
            except BaseException as error:
                resume, passed = generator.throw, [error]  # type: ignore[list-item]

    async def timed_async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        resume, passed = generator.asend, [None]
        while True:
            try:
                with Region(name):
                    passed.append(await resume(passed.pop()))
            except StopAsyncIteration:
                return
            try:
                passed.append((yield passed.pop()))
                resume = generator.asend
            except BaseException as error:
                resume, passed = generator.athrow, [error]  # type: ignore[list-item]

    if inspect.isgeneratorfunction(function):
        return timed_generator
    if inspect.isasyncgenfunction(function):
        return timed_async_generator
    return timed_coroutine if inspect.iscoroutinefunction(function) else timed
