"""Puts the profiler's times on our clock."""

import time
from collections.abc import Iterable, Sequence
from time import perf_counter_ns

import numpy as np
from torch._C._profiler import _RecordFunctionFast

PROBE = "torchblame::clock"
_PROBES = 3  # one may be preempted


def send_probes() -> list[int]:
    """Read our clock inside ranges that the profiler times with its own, whichever that is."""
    readings = []
    for _ in range(_PROBES):
        with _RecordFunctionFast(PROBE):
            readings.append(perf_counter_ns())
    return readings


def wall_anchor() -> tuple[int, int]:
    """Unix time, which is Kineto's clock, and ours at the same moment."""
    readings = [(perf_counter_ns(), time.time_ns(), perf_counter_ns()) for _ in range(_PROBES)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall, (before + after) // 2


class Clock:
    """A line through two moments known on both clocks, so a wall clock that is set does no harm."""

    def __init__(self, first: tuple[int, int], last: tuple[int, int]) -> None:
        self._theirs, self._ours = first
        length = last[0] - first[0]
        self._rate = (last[1] - first[1]) / length if length else 1.0

    @classmethod
    def from_probes(cls, ranges: Sequence[tuple[int, int]], readings: Sequence[int]) -> "Clock":
        """`ranges` are the starts and ends of two rounds of probes, in the order sent."""
        probes = [
            (end - start, (start + end) // 2, ours)
            for (start, end), ours in zip(ranges, readings, strict=True)
        ]
        return cls(min(probes[:_PROBES])[1:], min(probes[_PROBES:])[1:])

    def __call__(self, theirs: int) -> int:
        return self._ours + int((theirs - self._theirs) * self._rate)

    def of_all(self, theirs: Iterable[int]) -> list[int]:
        since = np.fromiter(theirs, np.int64) - self._theirs
        ours: list[int] = ((since * self._rate).astype(np.int64) + self._ours).tolist()
        return ours
