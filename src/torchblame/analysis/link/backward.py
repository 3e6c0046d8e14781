"""Links each piece of backward to the forward operator that made its node."""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.model.intervals import LONG_NS, Flags, Intervals, Ints, at
from torchblame.store.schema import NONE, OpKind

# No operator makes more nodes than this; a larger count is damage, and would exhaust memory.
_MOST_NODES = 1 << 20


class Backward:
    """A *task* is the engine's work on one node: the node itself, its hooks and its sums."""

    def __init__(self, events: Events, step_of_op: Ints, earlier: pl.DataFrame | None) -> None:
        """`earlier` are the `claims` that earlier windows left."""
        kind, rows = events.op_kind, events.ops.rows
        is_node = kind == OpKind.BACKWARD_NODE
        # Traces from before 2022 have nodes with no task around them.
        bare = is_node & (at(kind, events.parent) != OpKind.BACKWARD_TASK)
        self.is_task: Flags = (kind == OpKind.BACKWARD_TASK) | bare
        self.tasks = np.flatnonzero(self.is_task)
        self.task = events.enclosing(self.is_task)

        numbered = is_node & (ints(rows, "seq") >= 0)
        nodes = np.flatnonzero(numbered)
        self.has_number: Flags = np.zeros(len(kind), dtype=bool)  # by task, or its feeder
        self.has_number[self.task[nodes]] = True
        self.in_node: Flags = (self.task >= 0) & (events.enclosing(numbered) >= self.task)

        self.claims = claims = _claims(rows)
        self.builds_graph: Flags = np.zeros(len(kind), dtype=bool)
        last = claims.unique(["thread", "seq"], keep="last") if _is_loose(claims) else claims
        self.builds_graph[ints(last, "op")] = True

        # By task: the forward operator.
        self.origin = np.full(len(kind), NONE)
        self.used_claims = _claimed_by(rows, nodes, claims)
        self.origin[self.task[nodes]] = at(ints(claims, "op"), self.used_claims)
        # By task, where the forward is in an earlier window: its row of `earlier`.
        self.earlier_origin = np.full(len(kind), NONE)
        if earlier is not None and len(lost := nodes[self.used_claims < 0]):
            self.earlier_origin[self.task[lost]] = _claimed_by(rows, lost, earlier)
        self._link_unnumbered(events, nodes, step_of_op)
        self.engine_threads = self._engine_threads(events)
        self.on_engine: Flags = np.isin(ints(rows, "thread"), self.engine_threads)
        self.handover_ns = self._handovers(events, step_of_op)
        start, end = events.ops.when
        self.busy = Intervals(start, end + self.handover_ns).pick(events.parent < 0)

    def _handovers(self, events: Events, step_of_op: Ints) -> Ints:
        """By task: the engine's time until the next, when it frees what the node saved."""
        top, (start, end) = np.flatnonzero(events.parent < 0), events.ops.when
        pairs = self.is_task[top[:-1]] & self.is_task[top[1:]]
        task, following = top[:-1][pairs], top[1:][pairs]
        gap = start[following] - end[task]
        elsewhere = events.samples.when.start[
            ~at(events.stacks.in_backward_call, events.samples.stack, True)
        ]
        same_pass = np.searchsorted(elsewhere, end[task]) == np.searchsorted(
            elsewhere, start[following]
        )
        for side in (ints(events.ops.rows, "thread"), events.ops.stack, step_of_op):
            same_pass &= side[task] == side[following]
        # Autograd's own thread sees no end of a pass, but for the next forward on the loop's.
        forwards = np.sort(events.axis.time(start[self.builds_graph & (self.task < 0)]))
        edges = (events.axis.time(end[task]), events.axis.time(start[following]))
        same_pass &= ~self.on_engine[task] | np.equal(*np.searchsorted(forwards, edges))
        handover_ns = np.zeros(len(start), dtype=np.int64)
        handover_ns[task] = gap * (same_pass & (gap < LONG_NS))
        return handover_ns

    def _link_unnumbered(self, events: Events, nodes: Ints, step_of_op: Ints) -> None:
        """The engine runs `AccumulateGrad` straight after the node that fed it."""
        tasks = self.tasks[~self.has_number[self.tasks]]
        feeder = at(self.task, at(nodes, np.searchsorted(nodes, tasks) - 1))
        thread = ints(events.ops.rows, "thread")
        # A graph built outside backward ends the pass.
        passes = np.cumsum(self.builds_graph & (self.task < 0))
        fed = (feeder >= 0) & (thread[feeder] == thread[tasks])
        fed &= (passes[feeder] == passes[tasks]) & (step_of_op[feeder] == step_of_op[tasks])
        for known in (self.origin, self.earlier_origin, self.has_number):
            known[tasks[fed]] = known[feeder[fed]]

    def _engine_threads(self, events: Events) -> list[int]:
        """Autograd's own threads, one for each device: they run tasks with no Python above."""
        thread = ints(events.ops.rows, "thread")
        tasks = self.tasks[events.parent[self.tasks] < 0]
        threads, number = np.unique(thread[tasks], return_inverse=True)
        bare = 2 * np.bincount(number, events.ops.stack[tasks] < 0) > np.bincount(number)
        builders = thread[self.builds_graph & (self.task < 0)]
        return [found for found in threads[bare].tolist() if found not in builders]


def _claims(rows: pl.DataFrame) -> pl.DataFrame:
    """One row for each node number that an operator may have used, in time order."""
    count = pl.col("seq_count").clip(upper_bound=_MOST_NODES)
    claims = (
        rows.select("thread", "start_ns", "seq", "seq_count", "seq_thread")
        .with_row_index("op")
        .filter(pl.col("seq_count") > 0, pl.col("seq") >= 0)
        .sort("start_ns", "op")
    )
    return claims.with_columns(seq=pl.int_ranges("seq", pl.col("seq") + count)).explode("seq")


def _is_loose(claims: pl.DataFrame) -> bool:
    """In a Chrome trace, operators carry the next number whether or not they use it."""
    return bool((claims["seq_thread"] == NONE).any())


def _claimed_by(rows: pl.DataFrame, nodes: Ints, claims: pl.DataFrame) -> Ints:
    """For each node, the row of `claims` that made it, or NONE."""
    wanted = rows.select("start_ns", "seq", "seq_thread")[nodes].with_row_index("node")
    keys = ["seq_thread", "seq"]
    if _is_loose(claims):
        # Each thread numbers its own nodes. Autograd's id for a thread isn't the system's, so
        # pair them by how many numbers they share.
        pairs = (
            wanted.join(claims.select("thread", "seq").unique(), on="seq")
            .group_by("seq_thread", "thread")
            .len()
            .sort("len", "thread", descending=[True, False])
            .unique("seq_thread", keep="first")
        )
        wanted, keys = wanted.join(pairs, on="seq_thread"), ["thread", "seq"]
    found = (
        wanted.select("node", "start_ns", *keys)
        .join(claims.select(*keys, made_ns="start_ns").with_row_index("order"), on=keys)
        .filter(pl.col("made_ns") < pl.col("start_ns"))
    )
    latest = np.full(len(nodes), NONE)
    np.maximum.at(latest, ints(found, "node"), ints(found, "order"))
    return latest
