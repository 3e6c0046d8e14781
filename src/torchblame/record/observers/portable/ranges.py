"""Follows `record_function` ranges from Python.

torch's profiler frees its events when it stops, yet a range that is open then writes to its event
when it ends, if a profiler is running again. So torch's side of each is ended first, and its true
length is measured here.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from types import FrameType
from typing import NamedTuple

import torch
from torch.autograd.profiler import record_function

from torchblame.record.hooking.compat import never_compile
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, SpanKind

RANGE_CODES = (record_function.__enter__.__code__, record_function.__exit__.__code__)
_FEWEST_PRUNED = 256


class _Open(NamedTuple):
    range: record_function
    thread: int
    start_ns: int
    stack: int


class Ranges:
    def __init__(self, rows: Rows, name: Callable[[str], int]) -> None:
        self.names: set[str] = set()  # of those followed here, which the profiler has too
        self._spans = rows["spans"]
        self._name = name
        self._open: dict[int, _Open] = {}

    def note(self, frame: FrameType, stack: int) -> None:
        """At a call of one of `RANGE_CODES`."""
        entered = frame.f_locals["self"]
        self._close(id(entered))
        if frame.f_code is RANGE_CODES[0]:
            self.names.add(entered.name)
            thread = threading.get_native_id()
            self._open[id(entered)] = _Open(entered, thread, perf_counter_ns(), stack)

    def close_optimizer_ranges(self) -> None:
        mine = [r for r in self._of_this_thread() if str(r.name).startswith("Optimizer.step#")]
        _end_for_torch(mine)
        for found in mine:
            self._close(id(found))

    def end_for_torch(self) -> None:
        _end_for_torch(self._of_this_thread())

    def close_all(self) -> None:
        for key in list(self._open):
            self._close(key)

    def _of_this_thread(self) -> list[record_function]:
        thread = threading.get_native_id()
        return [found.range for found in list(self._open.values()) if found.thread == thread]

    def _close(self, key: int) -> None:
        if found := self._open.pop(key, None):
            name, length_ns = self._name(str(found.range.name)), perf_counter_ns() - found.start_ns
            when = found.start_ns, length_ns
            self._spans.append((found.thread, SpanKind.ANNOTATION, name, *when, found.stack, NONE))


class EnteredRanges:
    """Knows every range, also those that begin while no calls are traced.

    It stands in for the attribute that `__enter__` sets. Wrapping that method instead would break
    TorchScript, which compiles its source. With no `__get__`, reads go to the instance as ever.
    """

    def __init__(self) -> None:
        self._entered: dict[int, weakref.ref[record_function]] = {}
        self._prune_at = _FEWEST_PRUNED
        record_function.record = self

    @never_compile
    def __set__(self, entered: record_function, record: object) -> None:
        entered.__dict__["record"] = record
        if record is not None:
            # With no callback, since an exception from a signal would be lost in one.
            self._entered[id(entered)] = weakref.ref(entered)
            if len(self._entered) > self._prune_at:
                for key, reference in list(self._entered.items()):
                    if reference() is None:
                        self._entered.pop(key, None)
                self._prune_at = 2 * len(self._entered) + _FEWEST_PRUNED

    def end_for_torch(self) -> None:
        alive = (reference() for reference in list(self._entered.values()))
        _end_for_torch(entered for entered in alive if entered is not None)

    def remove(self) -> None:
        if vars(record_function).get("record") is self:
            del record_function.record  # type: ignore[misc]


def _end_for_torch(ranges: Iterable[record_function]) -> None:
    """A second end, the program's, does nothing."""
    with torch._C.DisableTorchFunction():
        for entered in ranges:
            if (record := vars(entered).get("record")) is not None:
                torch.ops.profiler._record_function_exit._RecordFunction(record)
