"""TorchScript graphs that the JIT differentiates as a whole.

Such a graph's backward is one node, whose operators come from torch's own formulas and carry no
line of the program's. So they are matched with the graph's forward operators: matrix products one
by one where their order tells, and the rest by shares of the forward's time.
"""

import numpy as np
import polars as pl

from torchblame.analysis.link.backward import Backward
from torchblame.analysis.link.compiled import Shares
from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.model.frames import SCRIPT_GRAPH, Author
from torchblame.analysis.model.intervals import Flags, Ints, at
from torchblame.analysis.model.stages import Notice
from torchblame.store.schema import NONE, OpKind

_NODE = "DifferentiableGraphBackward"
_PRODUCTS = (
    *("aten::linear", "aten::matmul", "aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"),
    *("aten::conv", "aten::_convolution"),
)
_SHARES = Notice(
    "script-graphs",
    "TorchScript runs the backward of several lines as one graph. Its time is measured, but its "
    "split among those lines is an estimate, by their forward time. Such times are marked ~ "
    "(`estimated_ms`).",
)


class ScriptGraphs:
    def __init__(self, events: Events, backward: Backward, shares: Shares) -> None:
        self._events, self._stacks, self._shares = events, events.stacks, shares
        self._stack_of_op: Ints | None = None
        self._has_shared = False
        is_graph = events.named(events.ops, SCRIPT_GRAPH)
        if not is_graph.any():
            return
        stack = np.full(len(is_graph), NONE)
        # An operator of a graph, as opposed to one that it calls.
        is_direct = (events.op_kind == OpKind.OPERATOR) & (
            at(events.op_kind, events.parent) == OpKind.SCRIPT_FUNCTION
        )
        direct = np.flatnonzero(is_direct)
        product = events.named(events.ops, *_PRODUCTS)
        ops = pl.DataFrame({"op": direct, "product": product[direct]})
        forward = self._forward(ops.with_columns(graph=events.enclosing(is_graph)[direct]))
        moved = forward.filter(pl.col("stack") != pl.col("own"))
        stack[ints(moved, "op")] = ints(moved, "stack")

        tasks = self._tasks(backward, is_graph)
        products = ops.with_columns(task=backward.task[direct].astype(np.int64)).filter("product")
        for matched in (
            self._wholes(tasks, forward, product=False).rename({"task": "op"}),
            products.join(self._wholes(tasks, forward, product=True), on="task"),
            _paired(products, forward.filter("product").join(tasks, on="graph")),
        ):
            stack[ints(matched, "op")] = ints(matched, "stack")
        self._stack_of_op = at(stack, events.enclosing(stack >= 0))

    def stacks_of(self, op: Ints) -> Ints:
        """For work inside operator `op`: the stack to blame, or NONE to leave it as it is."""
        return np.full(len(op), NONE) if self._stack_of_op is None else at(self._stack_of_op, op)

    def warnings(self) -> list[Notice]:
        return [_SHARES] if self._has_shared else []

    def _forward(self, ops: pl.DataFrame) -> pl.DataFrame:
        """torch's formula for an operator may run others first, which belong to its line."""
        events = self._events
        ops = ops.filter(pl.col("graph") >= 0).cast({"graph": pl.Int64})
        own = events.ops.stack[ints(ops, "op")]
        generated = [frame.author is Author.GENERATED for frame in self._stacks.frames]
        frame = at(np.array(self._stacks.frame_id), own)
        has_line: Flags = ~at(np.array(generated, dtype=bool), frame, True)
        has_line &= own != events.ops.stack[ints(ops, "graph")]
        return (
            ops.with_columns(own=own, ns=events.ops.when.length[ints(ops, "op")].clip(1))
            .with_columns(stack=pl.when(pl.Series(has_line)).then("own"))
            .with_columns(pl.col("stack").backward_fill().forward_fill().over("graph"))
            .drop_nulls("stack")
        )

    def _tasks(self, backward: Backward, is_graph: Flags) -> pl.DataFrame:
        """Each `task` that runs a graph's backward, and that `graph`.

        A script's call makes one node for each graph that it runs, in order. If some of those
        nodes never ran, a task is left with all of the call's graphs.
        """
        events, rows = self._events, self._events.ops.rows
        names = events.names.str.ends_with(_NODE).fill_null(False).to_numpy()
        is_node = (events.op_kind == OpKind.BACKWARD_NODE) & at(names, ints(rows, "name"), False)
        task = backward.task[is_node].astype(np.int64)
        is_script = events.op_kind == OpKind.SCRIPT_FUNCTION
        call = events.enclosing(is_script & ~at(is_script, events.parent, False)).astype(np.int64)
        tasks = pl.DataFrame(
            {
                "task": task,
                "seq": ints(rows, "seq")[is_node],
                "call": at(call, backward.origin[task]),
            }
        ).with_columns(
            place=pl.col("seq").rank("dense").over("call"), count=pl.n_unique("seq").over("call")
        )
        graphs = pl.DataFrame({"graph": np.flatnonzero(is_graph), "call": call[is_graph]})
        graphs = graphs.with_columns(
            place=pl.col("graph").rank("dense").over("call"), count=pl.len().over("call")
        )
        exact = tasks.join(graphs, on=["call", "count", "place"])
        return pl.concat(
            found.select("task", "graph")
            for found in (exact, tasks.join(exact, on="task", how="anti").join(graphs, on="call"))
        )

    def _wholes(self, tasks: pl.DataFrame, forward: pl.DataFrame, product: bool) -> pl.DataFrame:
        """For each `task`, the `stack` that stands for its products, or for the rest of it."""
        # A graph of products alone pays for the rest with them.
        wanted = pl.col("product") == product
        ops = forward.filter(wanted if product else wanted | pl.col("product").all().over("graph"))
        by_graph = ops.group_by("graph", "stack").agg(pl.sum("ns"))
        rows = by_graph.join(tasks, on="graph").group_by("task", "stack").agg(pl.sum("ns"))
        rows = rows.with_columns(
            lines=pl.col("stack").sort().cast(pl.String).str.join(" ").over("task")
        )
        # Medians, since one interrupted operator would take the others' share.
        parts = rows.group_by("lines", "stack").agg(pl.median("ns")).sort("lines", "stack")
        wholes = {
            lines: self._whole(f"{product} {lines}", dict(own.select("stack", "ns").iter_rows()))
            for (lines,), own in parts.partition_by("lines", as_dict=True).items()
        }
        return rows.unique("task").select(
            "task", stack=pl.col("lines").replace_strict(wholes, return_dtype=pl.Int64)
        )

    def _whole(self, key: str, parts: dict[int, float]) -> int:
        """What can't be shared, such as a bar on the timeline, goes to the largest part."""
        largest = max(parts, key=parts.__getitem__)
        if len(parts) == 1:
            return largest
        whole, total = self._stacks.marked(largest, _NODE, key), sum(parts.values())
        self._shares[whole] = {part: ns / total for part, ns in parts.items()}
        self._has_shared = True
        return whole


def _paired(products: pl.DataFrame, forward: pl.DataFrame) -> pl.DataFrame:
    """Backward runs in reverse, with two products for each forward one at most."""
    order = pl.col("op").rank("ordinal", descending=True).over("task") - 1
    forward = forward.select("task", "stack", place=order, count=2 * pl.len().over("task"))
    products = products.with_columns(
        place=(pl.col("op").rank("ordinal").over("task") - 1) // 2, count=pl.len().over("task")
    )
    return products.join(forward, on=["task", "place", "count"])
