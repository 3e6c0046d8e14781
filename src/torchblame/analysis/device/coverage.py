"""Measures of sorted, disjoint intervals."""

import numpy as np
import polars as pl

from torchblame.analysis.model.intervals import Intervals, Ints, cut, union


def union_of(rows: pl.DataFrame) -> Intervals:
    """Of rows with `start_ns` and `end_ns`."""
    return union(Intervals(rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy()))


def intersection(some: Intervals, others: Intervals) -> Intervals:
    """The parts of `some` that lie in `others`, still apart where `some` only touch."""
    pieces = cut(some, others.edges())
    return pieces.pick(others.covering(pieces.start) >= 0)


def total(intervals: Intervals) -> int:
    return int(intervals.length.sum())


def covered(cover: Intervals, wanted: Intervals) -> Ints:
    """How much of each wanted interval lies inside `cover`."""
    if not len(cover.start):
        return np.zeros(len(wanted.start), np.int64)
    earlier = np.r_[0, np.cumsum(cover.length)]

    def up_to(times: Ints) -> Ints:
        last = np.maximum(np.searchsorted(cover.start, times, side="right") - 1, 0)
        start = cover.start[last]
        length: Ints = earlier[last] + np.clip(times, start, cover.end[last]) - start
        return length

    return up_to(wanted.end) - up_to(wanted.start)
