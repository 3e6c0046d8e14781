"""Vectorised work on intervals of time. Intervals include their start and exclude their end."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchblame.errors import TorchblameError
from torchblame.store.schema import NONE

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

# About two ticks of the sampler: a gap this long is expected to hold a sample of its own.
LONG_NS = 2_000_000


class Axis:
    """Lays the threads' clocks end to end, so that one sorted array serves all threads."""

    def __init__(self, threads: Iterable[int], first_ns: int, last_ns: int) -> None:
        self.threads = np.array(sorted(set(threads)), dtype=np.int64)
        self._origin = first_ns - 1
        self._width = last_ns - first_ns + 3
        if self._width * (len(self.threads) + 1) >= 2**62:
            raise TorchblameError(
                "recording-damaged",
                f"its times run from {first_ns} to {last_ns} ns, which no run does. "
                "Copy it again, or record again.",
            )

    def place(self, thread: Ints | int, time_ns: Ints) -> Ints:
        """Unknown threads share an empty lane after the others."""
        lane = np.searchsorted(self.threads, thread)
        lane = np.where(self.threads.take(lane, mode="clip") == thread, lane, len(self.threads))
        return lane * self._width + np.clip(time_ns - self._origin, 0, self._width - 1)

    def thread(self, places: Ints) -> Ints:
        return self.threads.take(places // self._width, mode="clip")

    def time(self, places: Ints) -> Ints:
        time_ns: Ints = places % self._width + self._origin
        return time_ns


class Intervals(NamedTuple):
    start: Ints
    end: Ints

    @property
    def length(self) -> Ints:
        return self.end - self.start

    def pick(self, rows: Ints | Flags) -> "Intervals":
        return Intervals(self.start[rows], self.end[rows])

    def edges(self) -> Ints:
        return np.concatenate(self)

    def covering(self, points: Ints) -> Ints:
        """The row that holds each point, or NONE. The intervals must be sorted and disjoint."""
        edges = np.column_stack(self).ravel()
        rows = np.column_stack([np.arange(len(self.start)), np.full(len(self.start), NONE)])
        # Damaged input may overlap, and the search needs order.
        return look_up(np.maximum.accumulate(edges), rows.ravel(), points)


def at(values: NDArray[Any], rows: NDArray[Any], missing: Any = NONE) -> NDArray[Any]:
    """`values[rows]`, with `missing` where a row is NONE."""
    found: NDArray[Any]
    if len(values) <= 2 * len(rows):
        found = np.append(values, np.array(missing, dtype=values.dtype)).take(rows)
    else:
        found = np.where(rows >= 0, values[rows], missing)
    return found


def distinct(values: Ints) -> Ints:
    """As `np.unique`, which from NumPy 2.3 on hashes, and is far slower where few values repeat."""
    values = np.sort(values)
    first = np.ones(len(values), dtype=bool)
    first[1:] = values[1:] != values[:-1]
    return values[first]


def look_up(edges: Ints, values: NDArray[Any], points: Ints, before: int = NONE) -> NDArray[Any]:
    """A step function: `values[i]` holds from `edges[i]` on, and `before` until the first."""
    values = np.concatenate([np.array([before], dtype=values.dtype), values])
    if len(points) > 4 * len(edges) and (points[1:] >= points[:-1]).all():
        firsts = np.searchsorted(points, edges)
        return np.repeat(values, np.diff(firsts, prepend=0, append=len(points)))
    return values.take(np.searchsorted(edges, points, "right"))


def concat(*parts: Intervals) -> Intervals:
    return Intervals(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def in_order(intervals: Intervals) -> Intervals:
    return intervals.pick(np.argsort(intervals.start, kind="stable"))


def union(*parts: Intervals) -> Intervals:
    start, end = in_order(concat(*parts))
    reach = np.maximum.accumulate(end)
    first = np.ones(len(start), dtype=bool)
    first[1:] = start[1:] > reach[:-1]
    return Intervals(start[first], reach[np.roll(first, -1)])


def cut(intervals: Intervals, edges: Ints) -> Intervals:
    """Sorted, disjoint intervals, split at every edge that falls inside one."""
    points = np.sort(np.concatenate([intervals.edges(), edges]), kind="stable")
    pieces = Intervals(points[:-1], points[1:])
    return pieces.pick((pieces.length > 0) & (intervals.covering(pieces.start) >= 0))


def subtract(intervals: Intervals, holes: Intervals) -> Intervals:
    """Both must be sorted and disjoint."""
    pieces = cut(intervals, holes.edges())
    return pieces.pick(holes.covering(pieces.start) < 0)


def nest(intervals: Intervals) -> tuple[Ints, Intervals]:
    """The parent of each interval, and the intervals clamped to nest strictly.

    They must be sorted by start, the longer first. Rounded timestamps make children outlast their
    parents and siblings overlap, so the parent is the last interval to hold a child's middle.
    """
    start, end = intervals
    parent = _holders(end, start)
    if (end <= at(end, parent, np.iinfo(np.int64).max)).all():
        return parent, intervals

    parent = _holders(end, start + (end - start) // 2)
    by_parent = np.argsort(parent, kind="stable")
    siblings = parent[by_parent[:-1]] == parent[by_parent[1:]]
    elder, younger = by_parent[:-1][siblings], by_parent[1:][siblings]
    end = end.copy()
    end[elder] = np.minimum(end[elder], start[younger])
    end = fold_up(parent, end, np.minimum)
    return parent, Intervals(np.minimum(start, end), end)


def _holders(end: Ints, points: Ints) -> Ints:
    """For each row, the last row before it that ends after its point."""
    holder = np.arange(len(end)) - 1
    holder[1:][points[1:] >= np.maximum.accumulate(end)[:-1]] = NONE
    rows = np.flatnonzero(holder >= 0)
    while len(rows):
        rows = rows[end[holder[rows]] <= points[rows]]
        holder[rows] = holder[holder[rows]]
        rows = rows[holder[rows] >= 0]
    return holder


def innermost(nested: Intervals, parent: Ints, points: Ints) -> Ints:
    """The deepest of the intervals from `nest` that holds each point, or NONE."""
    found = np.searchsorted(nested.start, points, "right") - 1
    rows = np.flatnonzero(found >= 0)
    while len(rows):
        rows = rows[nested.end[found[rows]] <= points[rows]]
        found[rows] = parent[found[rows]]
        rows = rows[found[rows] >= 0]
    return found


def fold_up(parent: Ints, values: NDArray[Any], combine: np.ufunc) -> NDArray[Any]:
    """Each node's value combined with those of all its ancestors."""
    values, above = values.copy(), parent.copy()
    rows = np.flatnonzero(above >= 0)
    while len(rows):
        ancestors = above[rows]
        values[rows] = combine(values[rows], values[ancestors])
        ancestors = above[rows] = above[ancestors]
        rows = rows[ancestors >= 0]
    return values


def sum_by(rows: Ints, values: NDArray[Any], size: int) -> NDArray[Any]:
    """The sum of the values for each row; NONE is left out."""
    sums = np.zeros(size + 1, dtype=values.dtype)
    np.add.at(sums, rows, values)
    return sums[:-1]
