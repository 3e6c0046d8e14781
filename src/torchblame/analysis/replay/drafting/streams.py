"""A step's kernels on their streams, tied to the host by launches and by its waits.

Kernels that follow each other, with nothing else waiting for them, are one edge: a *run*.
"""

import numpy as np
import polars as pl

from torchblame.analysis.device.waits import LAUNCH_LATENCY_NS
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Ints
from torchblame.analysis.ranks.collectives import Collectives
from torchblame.analysis.replay.drafting.draft import Draft
from torchblame.analysis.replay.drafting.kernels import NEVER, Kernels
from torchblame.analysis.replay.graph import ACTIVITY, Lane
from torchblame.store.schema import NONE

_RUNS_IN_A_STEP = 100  # at least, so that none is long enough to hide a wait
# With a long queue before it, a launch that takes longer than this is waiting for room in it.
_LAUNCH_NS, _LAUNCH_NS_A_KERNEL = 20_000, 2_000
_LONG_QUEUE_NS, _LONG_QUEUE_CALLS = 1_000_000, 8


def add_streams(
    kernels: Kernels, draft: Draft, row: int, paced: tuple[int, int], found: Collectives
) -> None:
    """`row` is the step's, and `paced` when the device began and finished it."""
    launched = (kernels.launch >= draft.start_ns) & (kernels.launch < draft.end_ns)
    launched &= kernels.step == row
    adrift = (kernels.launch == NEVER) & (kernels.start >= paced[0]) & (kernels.start < paced[1])
    if len(members := np.flatnonzero(launched | adrift)):
        step = _Step(kernels, draft, members)
        step.add_runs(max(paced[1] - paced[0], draft.end_ns - draft.start_ns), found)
        step.add_syncs()
        step.add_full_queue()


class _Step:
    """A *place* is a position among the step's own kernels, its `members`."""

    def __init__(self, kernels: Kernels, draft: Draft, members: Ints) -> None:
        self._kernels, self._draft, self._members = kernels, draft, members
        self._queue = kernels.queue[members]
        waiter, awaited = kernels.kernel_pairs
        own = np.isin(waiter, members)
        self._pairs = self._known(np.searchsorted(members, waiter[own]), awaited[own])
        call, awaited = kernels.sync_pairs
        start = ints(kernels.syncs, "start_ns")[call]
        own = (start >= draft.start_ns) & (start < draft.end_ns)
        self._syncs = self._known(call[own], awaited[own])
        self._ends = members[:0]  # by place: the moment at which its run ends

    def _known(self, waiter: Ints, awaited: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Each waiter, and the end, place and laps of its kernel.

        An earlier step's kernel is taken for this step's that is as far from the stream's last.
        """
        queue, members = self._kernels.queue[awaited], self._members
        first, last = (np.searchsorted(self._queue, queue, side) for side in ("left", "right"))
        place = np.searchsorted(members, awaited)
        known = place < last
        known &= last > first
        waiter, awaited, first, last, place = (
            v[known] for v in (waiter, awaited, first, last, place)
        )
        back = np.minimum(awaited - members[first], 0)
        laps, within = np.divmod(back, last - first)
        return waiter, self._kernels.end[awaited], np.where(back < 0, first + within, place), -laps

    def add_runs(self, length_ns: int, found: Collectives) -> None:
        kernels, draft, members = self._kernels, self._draft, self._members
        start, end, handed = kernels.start[members], kernels.end[members], kernels.handed[members]
        waiter, awaited_ns, awaited, laps = self._pairs
        could = kernels.free[members]
        np.maximum.at(could, waiter, awaited_ns)
        by_launch = handed > could
        could = np.maximum(could, handed)
        delay = np.where(could > NEVER, start - could, 0).clip(0)

        opens = np.r_[True, np.diff(self._queue) != 0]
        closes = np.roll(opens, -1)
        alone: Flags = closes | kernels.comm[members]
        alone[np.r_[awaited, self._syncs[2]]] = True
        heads = opens | alone | np.roll(alone, 1) | (delay > LAUNCH_LATENCY_NS)
        heads[waiter] = True
        for times in (start, handed):
            heads[1:] |= np.diff(times // (length_ns // _RUNS_IN_A_STEP + 1)) != 0
        run, first = np.cumsum(heads) - 1, np.flatnonzero(heads)

        stream, comm = kernels.stream[members[first]], kernels.comm[members[first]]
        lane = np.where(comm, Lane.COMM, Lane.DEVICE)
        ready = draft.moments(start[first], lane, stream)
        begins = ready.copy()
        begins[comm] = draft.moments(start[first[comm]], Lane.COMM, stream[comm])
        done = draft.moments(end[np.roll(heads, -1)], lane, stream)
        self._ends = done[run]
        previous = np.arange(len(first)) - 1
        previous[run[opens]] = run[closes]
        draft.link(done[previous], ready, opens[first])
        draft.link(self._ends[awaited], ready[run[waiter]], laps)
        edges = draft.link(begins, done)
        draft.work(edges[run], end - start, kernels.activities[:, members])

        # The delay before a kernel is the launch's latency, or else the device's own.
        delay_edge = edges[run]
        delay_edge[first[comm]] = draft.link(ready[comm], begins[comm])
        launched = first[handed[first] > NEVER]
        launches = draft.mark_each(kernels.thread[members[launched]], handed[launched])
        latency = draft.link(launches, ready[run[launched]])
        delay_edge[launched] = np.where(by_launch[launched], latency, delay_edge[launched])
        between = kernels.activities[:, members]
        between[ACTIVITY.index("kernel")], between[ACTIVITY.index("lane")] = NONE, Lane.DEVICE
        draft.work(delay_edge, delay * (heads | ~by_launch), between)
        self._note(found, members[first[comm]], ready[comm], begins[comm], edges[comm])

    def _note(self, found: Collectives, members: Ints, *numbers: Ints) -> None:
        """Those whose partners are known."""
        if not found.on_device:
            return
        named = found.calls.select("start_ns", "end_ns", "channel", "name")
        calls = {row[:2]: row[2:] for row in named.iter_rows()}
        stored = self._kernels.rows.select("start_ns", "end_ns")[members].iter_rows()
        for when, *rest in zip(stored, *(some.tolist() for some in numbers), strict=True):
            if when in calls:
                self._draft.collectives.append((*calls[when], *when, *rest))

    def add_syncs(self) -> None:
        calls, draft = self._kernels.syncs, self._draft
        call, awaited_ns, awaited, laps = self._syncs
        used, number = np.unique(call, return_inverse=True)
        thread, start, end = (ints(calls, name)[used] for name in ("thread", "start_ns", "end_ns"))
        freed = start.copy()
        np.maximum.at(freed, number, np.minimum(awaited_ns, end[number]))
        draft.wait(thread, start, freed)
        # A device that was done already may not be, once the host is faster.
        edges = draft.link(self._ends[awaited], draft.mark_each(thread, freed)[number], laps)
        draft.work(edges, 1, self._kernels.sync_activities[:, call])

    def add_full_queue(self) -> None:
        """The host can't then be what limits the step, so such a wait needs no edge."""
        calls = (
            self._kernels.rows.select("thread", "launch_ns", "launched_ns", "start_ns")[
                self._members
            ]
            .drop_nulls()
            .group_by("thread", "launch_ns", "launched_ns")
            .agg(pl.min("start_ns"), kernels=pl.len())
        )
        begin, end = ints(calls, "launch_ns"), ints(calls, "launched_ns")
        queued_ns = ints(calls, "start_ns") - end
        full = queued_ns > np.maximum(_LONG_QUEUE_NS, _LONG_QUEUE_CALLS * (end - begin))
        own_ns = _LAUNCH_NS + _LAUNCH_NS_A_KERNEL * ints(calls, "kernels")
        self._draft.wait(ints(calls, "thread")[full], (begin + own_ns)[full], end[full])
