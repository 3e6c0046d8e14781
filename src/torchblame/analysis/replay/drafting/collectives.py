"""Collectives, sends and receives that run on the host, as gloo's do."""

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import intersection, union_of
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import LONG_NS, Intervals, Ints, subtract, union
from torchblame.analysis.model.stages import Linked
from torchblame.analysis.ranks.collectives import Collectives
from torchblame.analysis.replay.drafting.draft import Draft
from torchblame.analysis.replay.drafting.host import Host, activities, spans_of
from torchblame.analysis.replay.graph import Lane
from torchblame.analysis.time.lines import source_of
from torchblame.store.schema import NONE

_LEAST_WAIT_NS = 200_000  # a shorter pause between operators may be chance
# A wait is a call into C, so the user's line is the innermost frame, as it is for a sleep.
_MAY_WAIT = r"wait|result\(|barrier|synchronize"


def add_collectives(host: Host, draft: Draft, found: Collectives) -> None:
    calls = found.calls.filter(pl.col("start_ns").is_between(draft.start_ns, draft.end_ns - 1))
    if found.on_device or calls.is_empty():
        return
    stalls = subtract(union_of(found.stalls), _own_python(host.linked, host.python_in(draft)))
    start, end = ints(calls, "start_ns"), ints(calls, "end_ns")
    waits = Intervals(*np.array([_wait(stalls, *when) for when in zip(start, end, strict=True)]).T)
    waited = waits.length > 0
    end = np.where(waited, waits.end, end)
    draft.wait(draft.loop, *waits)

    issued = draft.mark(draft.loop, start)
    ready, begins, done = (draft.moments(time, Lane.COMM, NONE) for time in (start, start, end))
    draft.link(np.r_[issued, ready], np.r_[ready, begins])
    edges = draft.link(begins, done)
    # One that begins while the loop stands still was queued behind another.
    by_end = np.argsort(end, kind="stable")
    earlier = np.searchsorted(end[by_end], start, "right") - 1
    standing = union(waits.pick(waited))
    queued = (earlier >= 0) & (standing.covering(start - _LEAST_WAIT_NS) >= 0)
    draft.link(done[by_end[earlier[queued]]], ready[queued])
    # One that was done in time is needed by the end of its phase, as DDP's are.
    needed = np.where(waited, end, host.next_phase(end, draft.end_ns))
    draft.link(done, draft.mark(draft.loop, needed), end > draft.end_ns)

    # The time goes to the line that waits, as it does in the tables.
    times = np.where(waited, waits.start + waits.length // 2, start)
    blame = host.linked.locate(pl.DataFrame({"time_ns": times}).with_columns(thread=draft.loop))
    draft.work(edges, end - start, activities(Lane.COMM, blame, NONE, NONE))
    columns = calls["channel"], calls["name"], *(c.tolist() for c in (start, end, ready, begins))
    draft.collectives += zip(*columns, edges.tolist(), strict=True)


def _wait(stalls: Intervals, start_ns: int, end_ns: int) -> tuple[int, int]:
    """The loop's wait for one collective, whose own thread may note the end late."""
    first, after = np.searchsorted(stalls.end, start_ns), np.searchsorted(stalls.start, end_ns)
    near = stalls.pick(np.arange(first, after))
    during = intersection(near, Intervals(np.array([start_ns]), np.array([end_ns])))
    is_long = during.length >= min(_LEAST_WAIT_NS, (end_ns - start_ns) // 2)
    last = during.pick(is_long & (end_ns - during.end <= np.maximum(LONG_NS, during.length)))
    if len(last.end):
        longest = last.length.argmax()
        return int(last.start[longest]), int(last.end[longest])
    return start_ns, start_ns


def _own_python(linked: Linked, python: pl.DataFrame) -> Intervals:
    """When the loop ran the user's Python, which a collective may overlap."""
    python = python.filter(pl.col("op") == NONE, pl.col("stack") >= 0, thread=linked.loop_thread)
    stacks: Ints = np.unique(ints(python, "stack"))
    frames = linked.stacks.select("file", "line", "frame_file").with_row_index("stack")[stacks]
    sources = dict(linked.table("sources").select("file", "text").iter_rows())
    waits = source_of(frames.with_columns(pl.col("line").fill_null(0)), sources)
    in_torch = pl.col("frame_file").str.contains(r"(^|[/\\])torch[/\\]")
    own = frames.filter(~in_torch, ~waits.str.contains(_MAY_WAIT).fill_null(True))["stack"]
    return union(spans_of(python).pick(np.isin(ints(python, "stack"), own.to_numpy())))
