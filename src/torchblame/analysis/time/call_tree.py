"""The costs as one tree, for flame graphs. Backward hangs under the forward line that caused it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.time.costs import UNEXPLAINED
from torchblame.analysis.time.sums import MODULE
from torchblame.store.schema import NONE

ROOT = 0
_BACKWARD_PHASE = "[backward phase]"


class Node(NamedTuple):
    """`kind`: root, group, user, library or module; forward or backward for what the lines ran."""

    parent: int
    kind: str
    name: str
    file: str | None = None
    line: int | None = None


@dataclass
class CallTree:
    """Parents come before their children. The times are each node's own, summed as in `Run`."""

    nodes: list[Node] = field(default_factory=list)
    host_ms: list[float] = field(default_factory=list)
    device_ms: list[float] = field(default_factory=list)
    _ids: dict[Node, int] = field(default_factory=dict)

    def add(self, node: Node, host_ms: float = 0.0, device_ms: float = 0.0) -> int:
        id = self._ids.setdefault(node, len(self.nodes))
        if id == len(self.nodes):
            self.nodes.append(node)
            self.host_ms.append(0.0)
            self.device_ms.append(0.0)
        self.host_ms[id] += host_ms
        self.device_ms[id] += device_ms
        return id

    def with_children(self, own: list[float]) -> list[float]:
        totals = list(own)
        for id in range(len(totals) - 1, ROOT, -1):
            totals[self.nodes[id].parent] += totals[id]
        return totals

    def of_backward(self, own: list[float]) -> list[float]:
        return [ms * (node.kind == "backward") for node, ms in zip(self.nodes, own, strict=True)]

    def path(self, id: int) -> list[int]:
        """From below the root down to the node."""
        path = []
        while id != ROOT:
            path.append(id)
            id = self.nodes[id].parent
        return path[::-1]


def call_tree(run: Run, *, every_frame: bool) -> CallTree:
    """Without `every_frame`, only modules and the frames worth opening are nodes."""
    tree = CallTree()
    tree.add(Node(NONE, "root", "all"))
    paths = _Paths(tree, run, every_frame)
    for row in _leaves(run.costs, run.stacks.height > 0).iter_rows(named=True):
        top = tree.add(Node(ROOT, "group", row["group"])) if row["group"] else ROOT
        at = paths.node(top, row["stack"])
        if row["label"]:
            at = tree.add(Node(at, "group", row["label"]))
        op, place = row["op"], (row["file"], row["line"])
        if row["forward_ms"] or row["device_ms"]:
            leaf = Node(at, "forward", op, *place) if op else tree.nodes[at]
            tree.add(leaf, row["forward_ms"], row["device_ms"])
        if row["backward_ms"] or row["device_backward_ms"]:
            leaf = Node(at, "backward", "backward", *place)
            if op:
                above = at if row["label"] == _BACKWARD_PHASE else tree.add(leaf)
                leaf = Node(above, "backward", op, *place)
            tree.add(leaf, row["backward_ms"], row["device_backward_ms"])
    return tree


def _leaves(costs: pl.DataFrame, has_stacks: bool) -> pl.DataFrame:
    group = (
        pl.when(pl.col("process") == "worker")
        .then(pl.lit("[DataLoader workers]"))
        .when(~pl.col("loop"))
        .then(pl.format("[thread {}]", "thread"))
    )
    # An operator is not unexplained for lack of a stack, nor is anything where none were recorded.
    # Its phase stands in for its line.
    explained = pl.col("op").is_not_null() | (not has_stacks)
    label = (
        pl.when(pl.col("function") == UNEXPLAINED, explained)
        .then(pl.format("[{} phase]", "phase"))
        .otherwise("function")
    )
    keys = ["group", "stack", "file", "line", "label", "op"]
    figures = ["forward_ms", "backward_ms", "device_ms", "device_backward_ms"]
    forward = pl.col("total_ms").fill_null(0) - pl.col("backward_ms").fill_null(0)
    return (
        costs.with_columns(group=group, forward_ms=forward)
        .with_columns(label=pl.when(pl.col("file").is_null()).then(label))
        .group_by(keys)
        .agg(pl.col(figures).sum().clip(0))
        .filter(pl.any_horizontal(pl.col(figures) > 0))
        .sort(keys)
    )


class _Paths:
    """Finds the node of a stack, adding it and those above it as needed."""

    def __init__(self, tree: CallTree, run: Run, every_frame: bool) -> None:
        stacks, classes = run.stacks, run.modules.select(*MODULE, "class")
        id = pl.int_range(pl.len())
        worth_opening = id.is_in(pl.col("blamed").implode()) | id.is_in(pl.col("caller").implode())
        above = gather(stacks.select(MODULE), stacks["parent"])
        enters = pl.any_horizontal(pl.col(key).ne_missing(above[key]) for key in MODULE)
        path, kind = pl.col("path").replace("", None), pl.col("class")
        if every_frame:
            module = pl.concat_str("root", path, separator=".", ignore_nulls=True)
        else:  # the enclosing module is in view, so its path needn't be repeated
            own = path.str.strip_prefix(above["path"].fill_null("") + ".")
            module = pl.coalesce(pl.format("{} ({})", own, kind), own, "root")
        stacks = stacks.join(classes, on=MODULE, how="left", maintain_order="left")
        self._stacks = stacks.select(
            "parent",
            (pl.col("frame_file").fill_null("") != "")
            & (worth_opening | pl.col("user") | every_frame),
            pl.when("user").then(pl.lit("user")).otherwise(pl.lit("library")),
            "frame_function",
            pl.col("frame_file").alias("file"),
            "frame_line",
            pl.when(enters, pl.col("root").is_not_null()).then(module).alias("module"),
        ).rows()
        self._tree = tree
        self._known: dict[tuple[int, int], int] = {}

    def node(self, top: int, stack: int) -> int:
        pending = []
        while stack != NONE and (top, stack) not in self._known:
            pending.append(stack)
            stack = self._stacks[stack][0]
        at = self._known.get((top, stack), top)
        for stack in reversed(pending):
            _, shown, kind, function, file, line, module = self._stacks[stack]
            if module is not None:
                at = self._tree.add(Node(at, "module", module))
            elif shown:
                at = self._tree.add(Node(at, kind, function, file, line))
            self._known[top, stack] = at
        return at
