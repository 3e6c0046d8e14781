"""The threads that the loop waits for, on a future, a queue or a join.

Nothing records which thread a wait is for. It is for those that stop working as it ends, or
failing that, for those that work through it. A thread that the loop never waits for gets no lane.
"""

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import covered
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import LONG_NS, Intervals, concat, subtract, union
from torchblame.analysis.replay.drafting.draft import Draft
from torchblame.analysis.replay.drafting.host import Host, spans_of
from torchblame.store.schema import NONE

_SHORTEST_WAIT_NS = 200_000
_LEAST_SHARE = 0.5  # of a wait, for a thread that works on after it


def add_threads(host: Host, draft: Draft) -> None:
    python = host.python_in(draft).filter(pl.col("op") == NONE)
    blocked = python.filter("blocked", thread=draft.loop)
    waits = union(spans_of(blocked).pick(~host.from_workers(ints(blocked, "start_ns"))))
    waits = waits.pick(waits.length >= _SHORTEST_WAIT_NS)
    if not len(waits.start):
        return
    busy = _busy(host, draft, python)
    awaited = [(start, end, _awaited(busy, start, end)) for start, end in zip(*waits, strict=True)]
    draft.threads += sorted({thread for _, _, threads in awaited for thread in threads})
    whole = Intervals(np.array([draft.start_ns]), np.array([draft.end_ns]))
    for thread in draft.threads[1:]:
        draft.wait(thread, *subtract(whole, busy[thread]))
        # The loop set it going, by giving it a task or making room in its queue.
        starts = busy[thread].start
        if busy[thread].end[-1] > draft.end_ns - LONG_NS:  # its first work is the last, going on
            starts = starts[starts > draft.start_ns + LONG_NS]
        draft.link(draft.mark(draft.loop, starts), draft.mark(thread, starts))
    for start, _, threads in awaited:
        if threads:
            done = [draft.mark(thread, time)[0] for thread, time in threads.items()]
            draft.wait(draft.loop, start, last := max(threads.values()))
            draft.link(done, draft.mark(draft.loop, last))


def _busy(host: Host, draft: Draft, python: pl.DataFrame) -> dict[int, Intervals]:
    ops, found = host.linked.ops, {}
    threads = {*ops["thread"].unique(), *python["thread"].unique()}
    for thread in threads - {draft.loop, *host.engine_threads}:
        own = python.filter(thread=thread)
        start, end = concat(
            spans_of(ops.select("start_ns", "dur_ns")[host.ops_in(draft, [thread])]),
            spans_of(own.filter(~pl.col("blocked"))),
        )
        # Gaps too short for a sample are work too.
        start, end = union(Intervals(start, end + LONG_NS))
        limits = draft.start_ns, draft.end_ns
        work = Intervals(start.clip(*limits), (end - LONG_NS).clip(*limits))
        found[thread] = subtract(work.pick(work.length > 0), union(spans_of(own.filter("blocked"))))
    return found


def _awaited(busy: dict[int, Intervals], start_ns: int, end_ns: int) -> dict[int, int]:
    """Each thread, and when it had done what was waited for."""
    wait = Intervals(np.array([start_ns]), np.array([end_ns]))
    stopped, working = {}, {}
    for thread, work in busy.items():
        ends = work.end[(work.end > start_ns) & (work.end <= end_ns + LONG_NS // 2)]
        if len(ends):
            stopped[thread] = min(int(ends[-1]), end_ns)
        if covered(work, wait)[0] >= _LEAST_SHARE * (end_ns - start_ns):
            working[thread] = end_ns
    if stopped and max(stopped.values()) >= end_ns - LONG_NS:
        return stopped
    return working | {thread: time for thread, time in stopped.items() if thread in working}
