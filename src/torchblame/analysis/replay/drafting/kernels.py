"""One window's kernels, and what each of them and each of the host's calls had to wait for."""

import numpy as np
import polars as pl

from torchblame.analysis.device.join import join_kernels, name_matches, outermost_names
from torchblame.analysis.device.waits import LAUNCH_LATENCY_NS, blocking_calls
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Ints, at
from torchblame.analysis.model.stages import Linked
from torchblame.analysis.replay.drafting.host import activities
from torchblame.analysis.replay.graph import Lane
from torchblame.store.schema import NONE, WaitKind

NEVER = np.iinfo(np.int64).min // 2
_HELD_UP_NS = 20_000  # a kernel that starts this much later than it could have waited for another
_CLOCKS_DIFFER_NS = 20_000


class Kernels:
    """Arrays in order of stream and start. A *pair* is a waiter and the kernel it waits for."""

    def __init__(self, linked: Linked) -> None:
        self._linked, everything = linked, linked.once(join_kernels)
        stream = ("device", "stream")
        first_of_call = pl.min("start_ns").over("correlation")
        rows = everything.sort(*stream, maintain_order=True).with_columns(
            queue=pl.struct(stream).rle_id(),
            free_ns=pl.col("end_ns").cum_max().shift().over(stream).fill_null(NEVER),
            handed_ns=pl.when(pl.col("thread").is_not_null())
            .then(pl.max_horizontal("launch_ns", pl.min_horizontal("launched_ns", first_of_call)))
            .otherwise(NEVER),
        )
        self.rows = rows
        self.queue, self.stream = ints(rows, "queue"), ints(rows, "stream")
        self.step, self.comm = ints(rows, "step"), rows["comm"].to_numpy()
        self.free = ints(rows, "free_ns")  # when its stream was done with those before
        self.start = np.maximum(ints(rows, "start_ns"), self.free)
        self.end = np.maximum(ints(rows, "end_ns"), self.start)
        self.thread = rows["thread"].fill_null(NONE).to_numpy()
        self.launch = rows["launch_ns"].fill_null(NEVER).to_numpy()
        self.correlation = ints(rows, "correlation")
        self._by_end = np.argsort(self.end, kind="stable")
        self._queues = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(self.queue)) + 1)

        self.syncs = linked.once(blocking_calls).filter("sync")
        # A call that waits for its own copy hands it over first.
        own_wait = np.isin(self.correlation, ints(self.syncs, "correlation"))
        self.handed = np.where(own_wait, self.launch, ints(rows, "handed_ns"))
        self.kernel_pairs, self.sync_pairs = self._between_streams(), self._of_syncs()
        names = linked.ops["name"].to_numpy()
        called = outermost_names(linked, self.syncs["op"]).to_numpy()
        self.sync_activities = activities(Lane.SYNC, self.syncs, called, NONE)
        lane = np.where(self.comm, Lane.COMM, Lane.DEVICE)
        self.activities = activities(lane, rows, at(names, ints(rows, "op")), ints(rows, "name"))

    def last_ended(self, time_ns: Ints) -> Ints:
        return at(self._by_end, np.searchsorted(self.end[self._by_end], time_ns, "right") - 1)

    def _last_launched(self, members: Ints, time_ns: Ints) -> Ints:
        launches = np.maximum.accumulate(self.launch[members])
        return at(members, np.searchsorted(launches, time_ns, "right") - 1)

    def _between_streams(self) -> tuple[Ints, Ints]:
        pairs = self._stated_waits() or self._usual_waits()
        waiter, awaited = map(np.concatenate, zip(*pairs, strict=True))
        true = (waiter >= 0) & (awaited >= 0)
        true &= self.end[awaited] <= self.start[waiter] + _CLOCKS_DIFFER_NS
        waiter, awaited = waiter[true], awaited[true]
        # What is still unexplained waited for whichever kernel ended just before it began.
        could = np.maximum(self.free, self.handed)
        np.maximum.at(could, waiter, self.end[awaited])
        held = np.flatnonzero(self.start - could > _HELD_UP_NS)
        before = self.last_ended(self.start[held])
        ended = at(self.end, before, NEVER)
        fits = (ended > could[held]) & (self.start[held] - ended <= 4 * LAUNCH_LATENCY_NS)
        fits &= self.queue[before] != self.queue[held]
        return np.r_[waiter, held[fits]], np.r_[awaited, before[fits]]

    def _stated_waits(self) -> list[tuple[Ints, Ints]]:
        """Calls are numbered in order, so ids say what came before an event and after a wait."""
        waits = self._linked.table("waits").filter(
            pl.col("event_correlation") > 0, kind=int(WaitKind.STREAM_FOR_EVENT)
        )
        streams = self.rows["device", "stream"]
        queues = {streams.row(int(members[0])): members for members in self._queues}
        pairs = []
        for (device, stream, other), rows in waits.group_by("device", "stream", "event_stream"):
            if stream != other and {(device, stream), (device, other)} <= queues.keys():
                own, theirs = queues[device, stream], queues[device, other]
                ids = [np.maximum.accumulate(self.correlation[some]) for some in (own, theirs)]
                after = np.searchsorted(ids[0], ints(rows, "correlation"))
                before = np.searchsorted(ids[1], ints(rows, "event_correlation"), "right") - 1
                pairs.append((np.r_[own, NONE][after], at(theirs, before)))
        return pairs

    def _usual_waits(self) -> list[tuple[Ints, Ints]]:
        """With no record of events: a collective follows what the busiest stream was given before
        it, and that stream needs its result in the next phase."""
        main = max(self._queues, key=lambda members: int((~self.comm[members]).sum()))
        comm = np.flatnonzero(
            self.comm & (self.queue != self.queue[main[0]]) & (self.launch > NEVER)
        )
        phase = ints(self.rows, "phase")[main] + self.step[main] * 8
        changes = main[np.flatnonzero(np.diff(phase)) + 1]
        later = np.maximum(
            np.searchsorted(np.maximum.accumulate(self.launch[changes]), self.launch[comm]),
            np.searchsorted(self.start[changes], self.end[comm]),
        )
        return [
            (comm, self._last_launched(main, self.launch[comm])),
            (np.r_[changes, NONE][later], comm),
        ]

    def _of_syncs(self) -> tuple[Ints, Ints]:
        """A call waits for what ended during it, and for all of the stream or the device."""
        calls, linked = self.syncs, self._linked
        start, end = ints(calls, "start_ns"), ints(calls, "end_ns") + _CLOCKS_DIFFER_NS
        named = linked.table("launches").select(
            "correlation",
            device=name_matches(linked, "DeviceSynchronize|CtxSynchronize"),
            event=name_matches(linked, "EventSynchronize"),
        )
        of_device, of_event = (
            np.isin(ints(calls, "correlation"), ints(named.filter(kind), "correlation"))
            for kind in ("device", "event")
        )
        last = np.array([self._last_launched(members, start) for members in self._queues])
        done: Flags = (last >= 0) & (self.end[last] <= end)
        latest = np.where(done, self.launch[last], NEVER).argmax(axis=0)
        chosen = done & ~of_event & (of_device | (np.arange(len(last))[:, None] == latest))
        ended = self.last_ended(end)
        during = (at(self.end, ended, NEVER) > start) & (self.launch[ended] <= start)
        return np.r_[np.nonzero(chosen)[1], np.flatnonzero(during)], np.r_[
            last[chosen], ended[during]
        ]
