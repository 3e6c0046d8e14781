"""A step's graph while it is being made."""

from collections import defaultdict
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from torchblame.analysis.model.intervals import Intervals, Ints, concat, union
from torchblame.analysis.replay.graph import ACTIVITY, Lane

_NOTHING = np.zeros(0, np.int64)
_COLLECTIVES = {"channel": pl.String, "name": pl.String} | dict.fromkeys(
    ["start_ns", "end_ns", "ready", "begins", "edge"], pl.Int64
)


def _columns(*values: ArrayLike) -> list[NDArray[Any]]:
    return list(np.broadcast_arrays(*(np.atleast_1d(np.asarray(v, np.int64)) for v in values)))


def _joined(parts: list[list[NDArray[Any]]], names: list[str]) -> pl.DataFrame:
    columns = zip(*parts, strict=True) if parts else [[_NOTHING]] * len(names)
    return pl.DataFrame(dict(zip(names, map(np.concatenate, columns), strict=True)))


class Draft:
    """Others mark moments and waits on the host's threads first; `host` then joins them up."""

    def __init__(self, start_ns: int, end_ns: int, loop_thread: int) -> None:
        self.start_ns, self.end_ns, self.loop = start_ns, end_ns, loop_thread
        self.threads = [loop_thread]  # those with a lane of their own
        self.collectives: list[tuple[Any, ...]] = []
        self._moments: list[list[Ints]] = []
        self._edges: list[list[Ints]] = []
        self._work: list[list[Ints]] = []
        self._moment_count = self._edge_count = 0
        self._marks: dict[int, list[tuple[Ints, Ints]]] = defaultdict(list)
        self._waits: dict[int, list[Intervals]] = defaultdict(list)

    def moments(self, time_ns: ArrayLike, lane: ArrayLike, track: ArrayLike) -> Ints:
        self._moments.append(columns := _columns(time_ns, lane, track))
        self._moment_count += len(columns[0])
        return np.arange(self._moment_count - len(columns[0]), self._moment_count)

    def mark(self, thread: int, time_ns: ArrayLike) -> Ints:
        """Moments on a thread's lane. Of two at one time, the one marked first comes first."""
        times = np.clip(_columns(time_ns)[0], self.start_ns, self.end_ns)
        moments = self.moments(times, Lane.LOOP if thread == self.loop else Lane.THREAD, thread)
        self._marks[thread].append((times, moments))
        return moments

    def mark_each(self, threads: Ints, time_ns: Ints) -> Ints:
        """A thread with no lane acts for the loop."""
        moments, lanes = np.zeros(len(threads), np.int64), self._lanes(threads)
        for thread in self.threads:
            moments[lanes == thread] = self.mark(thread, time_ns[lanes == thread])
        return moments

    def wait(self, threads: ArrayLike, start_ns: ArrayLike, end_ns: ArrayLike) -> None:
        """These times are no work."""
        owners, start, end = _columns(threads, start_ns, end_ns)
        lanes = self._lanes(owners)
        for thread in self.threads:
            self._waits[thread].append(
                Intervals(start, end).pick((lanes == thread) & (end > start))
            )

    def link(self, source: ArrayLike, target: ArrayLike, laps: ArrayLike = 0) -> Ints:
        self._edges.append(columns := _columns(source, target, laps))
        self._edge_count += len(columns[0])
        return np.arange(self._edge_count - len(columns[0]), self._edge_count)

    def work(self, edge: Ints, ns: ArrayLike, activity: Ints, calls: ArrayLike = 0) -> None:
        """`activity` has a row for each of `ACTIVITY`, and a column for each edge given."""
        self._work.append(_columns(edge, ns, calls, *activity))

    def marks(self, thread: int) -> tuple[Ints, Ints]:
        """Their times and moments, in order."""
        times, moments = map(np.concatenate, zip(*self._marks[thread], strict=True))
        order = np.argsort(times, kind="stable")
        return times[order], moments[order]

    def waits(self, thread: int) -> Intervals:
        return union(concat(Intervals(_NOTHING, _NOTHING), *self._waits[thread]))

    def tables(self) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame, pl.DataFrame]:
        """As in `StepGraph`."""
        work = _joined(self._work, ["edge", "ns", "calls", *ACTIVITY]).filter(pl.col("ns") > 0)
        return (
            _joined(self._moments, ["time_ns", "lane", "track"]),
            _joined(self._edges, ["source", "target", "laps"]),
            work.group_by("edge", *ACTIVITY, maintain_order=True).sum(),
            pl.DataFrame(self.collectives, _COLLECTIVES, orient="row"),
        )

    def _lanes(self, threads: Ints) -> Ints:
        return np.where(np.isin(threads, self.threads), threads, self.loop)
