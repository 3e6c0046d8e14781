"""Ties the ranks' graphs of one step together at their collectives, and adds their workers."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Ints
from torchblame.analysis.replay.cycles import Cycle, Repeating
from torchblame.analysis.replay.graph import Lane, StepGraph
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE

Floats = NDArray[np.float64]


@dataclass
class Beside:
    """What a DataLoader's workers do beside the loop: `ns` a step, shared among them."""

    workers: int
    activities: Ints
    ns: Floats


@dataclass
class Member:
    """One process's graph of the step. Its activities are numbered from `first_activity` on."""

    meta: ProcessMeta
    graph: StepGraph
    work: pl.DataFrame  # of the graph's, what is replayed
    first_activity: int
    beside: list[Beside]


class JoinedStep:
    def __init__(self, members: list[Member]) -> None:
        graphs = [member.graph for member in members]
        self.step, self.share = graphs[0].step, graphs[0].share
        self.weight = float(np.mean([graph.weight for graph in graphs]))
        self.measured_ns = float(np.mean([graph.measured_ns for graph in graphs]))
        self._members = members
        self._first_moment = np.cumsum([0, *(graph.moments.height for graph in graphs)])
        self._first_edge = np.cumsum([0, *(graph.edges.height for graph in graphs)])
        self._size, self._edge_count = int(self._first_moment[-1]), int(self._first_edge[-1])
        self._added: list[tuple[int, int, int]] = []
        self._fed_by: dict[int, Member] = {}  # by the edge of its workers

        passing = np.ones(self._edge_count)  # the part of each edge's time that was no waiting
        meetings = self._meet(passing)
        work = []
        for member, first in zip(members, self._first_edge, strict=False):
            own = member.work
            edge = ints(own, "edge") + first
            activity = ints(own, "activity") + member.first_activity
            work.append((edge, activity, ints(own, "ns") * passing[edge], ints(own, "calls")))
            for beside in member.beside:
                # A queue's depth only bounds how far ahead these run, so they are a cycle alone.
                moment = self._moment()
                self._fed_by[loop := self._link(moment, moment, beside.workers)] = member
                edge = np.full(len(beside.ns), loop)
                work.append((edge, beside.activities, beside.ns * self.share, edge * 0))
        self.edge, self.activity, self.ns, self.calls = map(np.concatenate, zip(*work, strict=True))

        edges = [
            graph.edges.to_numpy() + np.array([first, first, 0])
            for graph, first in zip(graphs, self._first_moment, strict=False)
        ]
        self._edges = np.concatenate([*edges, np.array(self._added, np.int64).reshape(-1, 3)])
        source, target, laps = self._edges[: len(self._edges) - len(self._fed_by)].T
        self._repeating = Repeating(self._size, source, target, laps, meetings)

    def replay(self, factors: Floats, removed: Flags) -> Cycle:
        """With each activity taking that many times as long, and no edge of a `removed` one."""
        lengths = self._lengths(factors)
        lengths[self.edge[removed[self.activity]]] = -np.inf
        return self._repeating.slowest_cycle(lengths)

    def slowest_workers(self, factors: Floats) -> Cycle:
        """They are no part of `replay`."""
        lengths, laps = self._lengths(factors), self._edges[:, 2]
        cycles = (Cycle(lengths[e] / laps[e], np.array([e]), int(laps[e])) for e in self._fed_by)
        return max(cycles, key=lambda cycle: cycle.period_ns, default=Cycle(0, self.edge[:0], 1))

    def activities_on(self, cycle: Cycle) -> Ints:
        found: Ints = self.activity[np.isin(self.edge, cycle.edges)]
        return found

    def on_cycle(self, cycle: Cycle, factors: Floats) -> Floats:
        """Each activity's part of the period."""
        rows = np.isin(self.edge, cycle.edges)
        sums = np.bincount(self.activity[rows], self.ns[rows], len(factors))
        return sums * factors / cycle.laps

    def path(self, cycle: Cycle) -> pl.DataFrame:
        """`Replay.path`."""
        parts: list[pl.DataFrame] = []
        for index, member in enumerate(self._members):
            first, last = self._first_edge[index : index + 2]
            own = member.graph.edges[
                cycle.edges[(cycle.edges >= first) & (cycle.edges < last)] - first
            ]
            source, target = (member.graph.moments[own[end]] for end in ("source", "target"))
            rows = target.select(
                pl.lit(member.meta.id).alias("process"),
                "lane",
                "track",
                start_ns=source["time_ns"],
                end_ns="time_ns",
            )
            along = (source["track"] == target["track"]) & (own["laps"] == 0)
            parts.append(rows.filter(along, pl.col("end_ns") > pl.col("start_ns")))
        if len(cycle.edges) and (fed := self._fed_by.get(int(cycle.edges[0]))):
            times = ints(fed.graph.moments, "time_ns")
            row = fed.meta.id, int(Lane.WORKER), NONE, int(times.min()), int(times.max())
            parts.append(pl.DataFrame([row], parts[0].schema, orient="row"))
        return pl.concat(parts)

    def _lengths(self, factors: Floats) -> Floats:
        work_ns = self.ns * factors[self.activity]
        return np.bincount(self.edge, work_ns, len(self._edges)).astype(np.float64)

    def _moment(self) -> int:
        self._size += 1
        return self._size - 1

    def _link(self, source: int, target: int, laps: int = 0) -> int:
        self._added.append((source, target, laps))
        return self._edge_count + len(self._added) - 1

    def _meet(self, passing: Floats) -> list[int]:
        """Data passes once the last member is ready. Returns those moments, in order."""
        alike: dict[tuple[str, str], dict[int, list[tuple[int, ...]]]] = defaultdict(dict)
        for index, member in enumerate(self._members):
            for channel, name, *call in member.graph.collectives.sort("start_ns").iter_rows():
                alike[channel, name].setdefault(index, []).append(tuple(call))
        meetings = []
        for calls in alike.values():
            # Where ranks made different numbers of them, there is no telling which belong together.
            if len(calls) < 2 or len(Counter(map(len, calls.values()))) > 1:
                continue
            metas = [self._members[index].meta for index in calls]
            for together in zip(*calls.values(), strict=True):
                start, end, ready, begins, edge = np.array(together, np.int64).T
                meetings.append((start[0], meeting := self._moment()))
                for first, arrives, goes_on in zip(
                    self._first_moment[list(calls)], ready, begins, strict=True
                ):
                    self._link(first + arrives, meeting)
                    self._link(meeting, first + goes_on)
                shares = _passing_ns(metas, start, end) / np.maximum(end - start, 1)
                passing[self._first_edge[list(calls)] + edge] = shares
        return [meeting for _, meeting in sorted(meetings)]


def _passing_ns(metas: list[ProcessMeta], start: Ints, end: Ints) -> Ints:
    """Each member's time after the last had come. Only on one host can their clocks say that."""
    shortest = np.full(len(start), (end - start).min())
    if not metas[0].host or any(meta.host != metas[0].host for meta in metas):
        return shortest
    offsets = np.array([meta.epoch_offset_ns for meta in metas])
    after: Ints = end + offsets - (start + offsets).max()
    return after if after.min() >= 0 else shortest
