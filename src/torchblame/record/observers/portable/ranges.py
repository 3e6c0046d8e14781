"""Follows `record_function` ranges from Python.

torch's profiler frees its events when it stops, yet a range that is open then writes to its event
when it ends, if a profiler is running again. So torch's side of each is ended first, and its true
length is measured here.
"""

import gc
import threading
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from types import FrameType
from typing import NamedTuple

import torch
from torch.autograd.profiler import record_function

from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, SpanKind

RANGE_CODES = (record_function.__enter__.__code__, record_function.__exit__.__code__)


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


def end_unfollowed_ranges() -> None:
    """For ranges that began while nothing was watching. Searches the heap."""
    _end_for_torch(r for r in gc.get_referrers(record_function) if type(r) is record_function)


def _end_for_torch(ranges: Iterable[record_function]) -> None:
    """A second end, the program's, does nothing."""
    with torch._C.DisableTorchFunction():
        for entered in ranges:
            if (record := getattr(entered, "record", None)) is not None:
                torch.ops.profiler._record_function_exit._RecordFunction(record)
