"""The union of some intervals of time."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

Times = NDArray[np.int64]


@dataclass(frozen=True)
class Cover:
    """Disjoint intervals in order."""

    starts: Times
    ends: Times

    @classmethod
    def of(cls, intervals: pl.DataFrame) -> "Cover":
        """From rows with `start_ns` and `end_ns`, in order of start."""
        starts = intervals["start_ns"].to_numpy()
        if not len(starts):
            return cls(starts, starts)
        reached = np.maximum.accumulate(intervals["end_ns"].to_numpy())
        breaks = starts[1:] > reached[:-1]
        return cls(starts[np.r_[True, breaks]], reached[np.r_[breaks, True]])

    @property
    def length(self) -> int:
        return int((self.ends - self.starts).sum())

    def within(self, starts: Times, ends: Times) -> Times:
        """How much of each given interval is covered."""
        return self._before(ends) - self._before(starts)

    def contains(self, times: Times) -> NDArray[np.bool_]:
        return self.within(times, times + 1) > 0

    def without(self, other: "Cover") -> "Cover":
        edges = np.sort(np.r_[self.starts, self.ends, other.starts, other.ends])
        starts, ends = edges[:-1], edges[1:]
        kept = (ends > starts) & self.contains(starts) & ~other.contains(starts)
        return Cover(starts[kept], ends[kept])

    def _before(self, times: Times) -> Times:
        if not len(self.starts):
            return np.zeros(len(times), np.int64)
        whole = np.r_[0, np.cumsum(self.ends - self.starts)]
        last = np.maximum(np.searchsorted(self.starts, times, side="right") - 1, 0)
        part = np.clip(times, self.starts[last], self.ends[last]) - self.starts[last]
        covered: Times = whole[last] + part
        return covered
