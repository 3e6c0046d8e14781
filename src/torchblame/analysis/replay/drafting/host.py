"""The host's lanes: what each thread does between the moments that are marked on it."""

from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from torchblame.analysis.budget.untraced import without_tracing
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Intervals, Ints, at, distinct, look_up, union
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Kind, Linked, Phase
from torchblame.analysis.replay.drafting.draft import Draft
from torchblame.analysis.replay.graph import SHORT_GAPS, Lane
from torchblame.store.schema import NONE, FrameKind, OpKind, SpanKind

_BLOCKING = r"(^|[/\\])(threading|queue|selectors)\.py$"
_BLAME = ("owner", "stack", "kind", "phase")


def activities(lane: int | Ints, rows: pl.DataFrame, op: int | Ints, kernel: int | Ints) -> Ints:
    """`Draft.work`'s, for rows with the blame columns."""
    return np.stack(np.broadcast_arrays(lane, *(ints(rows, name) for name in _BLAME), op, kernel))


def spans_of(rows: pl.DataFrame) -> Intervals:
    start = ints(rows, "start_ns")
    return Intervals(start, start + ints(rows, "dur_ns"))


class Host:
    """One window's threads."""

    def __init__(self, linked: Linked) -> None:
        self.linked = linked
        self._ops = {name: linked.ops[name].to_numpy() for name in ("thread", "start_ns", "parent")}

    @cached_property
    def python(self) -> pl.DataFrame:
        """`Linked.python` in order, with `true_ns` and whether the thread is `blocked`."""
        linked = self.linked
        frames = linked.stacks.select("parent", "frame_file", "frame_kind", "user")
        blocks = frames["frame_file"].str.contains(_BLOCKING).fill_null(False) & ~frames["user"]
        builtin = (frames["frame_kind"] == FrameKind.BUILTIN).fill_null(False).to_numpy()
        blocked = blocks.to_numpy() | builtin & at(blocks.to_numpy(), ints(frames, "parent"), False)
        return linked.python.with_columns(
            true_ns=linked.once(without_tracing).python["dur_ns"],
            blocked=at(blocked, ints(linked.python, "stack"), False),
        ).sort("start_ns", maintain_order=True)

    def python_in(self, draft: Draft) -> pl.DataFrame:
        first, last = np.searchsorted(self.python["start_ns"], [draft.start_ns, draft.end_ns])
        return self.python[int(first) : int(last)]

    def ops_in(self, draft: Draft, threads: list[int]) -> Ints:
        """Also those that began before the step and reach into it."""
        ops = self._ops
        found = []
        for thread in threads:
            first, last = np.searchsorted(ops["thread"], [thread, thread + 1])
            begin, end = first + np.searchsorted(
                ops["start_ns"][first:last], [draft.start_ns, draft.end_ns]
            )
            above, op = [], begin - 1 if begin > first else NONE
            while op >= 0:
                above.append(op)
                op = ops["parent"][op]
            found += [np.array(above[::-1], np.int64), np.arange(begin, end)]
        return np.concatenate(found)

    def from_workers(self, start_ns: Ints) -> Flags:
        """Whether the loop is taking a batch that was prefetched, as an epoch's first is not."""
        found: Flags = self._prefetched.covering(start_ns) >= 0
        return found

    @cached_property
    def _prefetched(self) -> Intervals:
        linked = self.linked
        fetches = linked.table("spans").filter(kind=int(SpanKind.FETCH), thread=linked.loop_thread)
        fetches = fetches.filter(pl.col("key") != NONE).sort("start_ns")
        is_batch = pl.lit(linked.text(fetches["name"]).fill_null("") != "")
        fetches = fetches.with_columns(is_batch=is_batch)
        follows_one = pl.col("is_batch").shift(fill_value=True).over("key")
        return union(spans_of(fetches.filter("is_batch", follows_one)))

    @cached_property
    def engine_threads(self) -> list[int]:
        """Autograd's: they run the backward of what another thread built."""
        thread, kind = self._ops["thread"], self.linked.ops["op_kind"].to_numpy()
        top = (self._ops["parent"] == NONE) & (thread != self.linked.loop_thread)
        threads, number = np.unique(thread[top], return_inverse=True)
        tasks = np.isin(kind[top], [OpKind.BACKWARD_TASK, OpKind.BACKWARD_NODE])
        found: list[int] = threads[2 * np.bincount(number, tasks) > np.bincount(number)].tolist()
        return found

    def phase_at(self, time_ns: Ints) -> Ints:
        phases = self.linked.phases
        return look_up(ints(phases, "start_ns"), ints(phases, "phase"), time_ns, Phase.OTHER)

    def next_phase(self, time_ns: Ints, end_ns: int) -> Ints:
        """When the loop next changes phase, or else `end_ns`."""
        starts = ints(self.linked.phases, "start_ns")
        return np.append(starts, end_ns)[np.searchsorted(starts, time_ns)].clip(max=end_ns)


def add_lanes(host: Host, draft: Draft) -> None:
    """The last thing done to a draft."""
    for thread in draft.threads:
        first = draft.moments(draft.start_ns, _lane(draft, thread), thread)
        draft.mark(thread, draft.end_ns)
        times, moments = draft.marks(thread)
        times, moments = np.r_[draft.start_ns, times], np.r_[first, moments]
        edges = draft.link(moments[:-1], moments[1:])
        draft.link(moments[-1], first, 1)
        _add_work(host, draft, thread, times, edges)


def _lane(draft: Draft, thread: int) -> Lane:
    return Lane.LOOP if thread == draft.loop else Lane.THREAD


def _add_work(host: Host, draft: Draft, thread: int, marks: Ints, edges: Ints) -> None:
    """Cuts the lane's time wherever anything begins or ends, and gives each piece its activity."""
    is_loop, waits = thread == draft.loop, draft.waits(thread)
    threads = [thread, *(host.engine_threads if is_loop else ())]
    ops = _Operators(host, host.ops_in(draft, threads), _lane(draft, thread))
    python = host.python_in(draft).filter(pl.col("thread").is_in(threads))
    lanes = np.full(python.height, _lane(draft, thread))
    if is_loop and (blocked := python["blocked"].to_numpy()).any():
        lanes[blocked & host.from_workers(ints(python, "start_ns"))] = Lane.QUEUE
    in_python = activities(lanes, python, NONE, NONE)
    between = ints(python, "op") == NONE
    placed = spans_of(python).pick(between)

    changes = ints(host.linked.phases, "start_ns")
    points = np.concatenate([marks, waits.edges(), ops.changes, placed.edges(), changes])
    points = distinct(points.clip(draft.start_ns, draft.end_ns))
    works = waits.covering(points[:-1]) < 0
    start, length = points[:-1][works], np.diff(points)[works]

    def edge_at(time_ns: Ints) -> Ints:
        return edges[np.searchsorted(marks[:-1], time_ns, "right") - 1]

    op, piece = ops.at(start), at(np.flatnonzero(between), placed.covering(start))
    true_ns = ints(python, "true_ns")
    rows = op >= 0
    ns, calls = length[rows] * ops.own_share[op[rows]], start[rows] == ops.start[op[rows]]
    draft.work(edge_at(start[rows]), ns.round(), ops.activities[:, op[rows]], calls)
    rows = (op < 0) & (piece >= 0)
    ns = length[rows] * (true_ns / ints(python, "dur_ns").clip(1))[piece[rows]]
    draft.work(edge_at(start[rows]), ns.round(), in_python[:, piece[rows]])
    rows = (op < 0) & (piece < 0)
    gaps = _lane(draft, thread), thread, SHORT_GAPS, Kind.PYTHON, host.phase_at(start[rows])
    draft.work(edge_at(start[rows]), length[rows], np.stack(np.broadcast_arrays(*gaps, NONE, NONE)))
    # The Python that operators ran is known by its amount, and roughly by its time.
    rows = ~between & (waits.covering(ints(python, "start_ns")) < 0)
    draft.work(edge_at(ints(python, "start_ns")[rows]), true_ns[rows], in_python[:, rows])


class _Operators:
    """Which of some operators is the innermost at each time."""

    def __init__(self, host: Host, numbers: Ints, lane: Lane) -> None:
        columns = ["start_ns", "dur_ns", "self_ns", "blamed_ns", "parent", "depth", "name"]
        rows = gather(host.linked.ops[[*columns, *_BLAME, "op_kind"]], numbers)
        self.start, end = spans_of(rows)
        self_ns, blamed_ns = ints(rows, "self_ns"), ints(rows, "blamed_ns")
        end = end + (blamed_ns - self_ns).clip(0)  # the engine's moment until its next task
        self.own_share: NDArray[np.float64] = (blamed_ns / self_ns.clip(1)).clip(0, 1)
        name = np.where(ints(rows, "op_kind") == NONE, NONE, ints(rows, "name"))
        self.activities = activities(lane, rows, name, NONE)

        order, stored, depth = np.argsort(numbers), ints(rows, "parent"), ints(rows, "depth")
        parent = at(order, np.where(stored >= 0, np.searchsorted(numbers[order], stored), NONE))
        lasting = np.flatnonzero(end > self.start)
        times = np.r_[end[lasting], self.start[lasting]]
        # At one time, inner operators end first, and then outer ones begin.
        events = np.lexsort((np.r_[-1 - depth[lasting], depth[lasting]], times))
        self.changes, self._running = times[events], np.r_[parent[lasting], lasting][events]

    def at(self, time_ns: Ints) -> Ints:
        return look_up(self.changes, self._running, time_ns)
