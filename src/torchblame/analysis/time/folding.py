"""Folds repeated layers into one row each: `h.0.mlp` and `h.1.mlp` become `h.*.mlp`."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

import polars as pl

from torchblame.analysis.forest import ModulePaths

_TIMES = ("forward_ms", "backward_ms", "total_ms", "device_ms", "critical_ms")
_SUMS = ("calls", *_TIMES, "peak_bytes")
_OUTLIER = 3  # a layer this many times costlier than its like is worth seeing by itself


@dataclass
class Node:
    """Modules that are shown as one, with their sums."""

    root: str
    path: str
    rows: list[dict[str, Any]]
    children: list["Node"] = field(default_factory=list)

    def __getitem__(self, column: str) -> Any:
        values = [row[column] for row in self.rows if row[column] is not None]
        if not values:
            return None
        return sum(values) if column in _SUMS else values[0]


def module_tree(modules: pl.DataFrame, cost: str, fold: bool) -> list[Node]:
    """The roots of `Run.modules`, with children sorted by `cost` if folded, else by path."""
    rows = {(row["root"], row["path"]): row for row in modules.iter_rows(named=True)}
    paths = ModulePaths(rows)
    keys = list(paths.ids)
    above = paths.nearest_above(lambda id: keys[id] in rows)
    below: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for key, row in rows.items():
        below[above[paths.ids[key]]].append(row)

    roots = [Node(row["root"], row["path"], [row]) for row in below[-1]]
    pending = list(roots)
    while pending:
        node = pending.pop()
        named = defaultdict(list)
        for member in node.rows:
            for child in below[paths.ids[node.root, member["path"]]]:
                named[child["path"].removeprefix(member["path"]).lstrip(".")].append(child)
        numbered = [Node(node.root, name, named[name]) for name in named if name.isdecimal()]
        if fold and _are_alike(numbered, cost):
            named["*"] = [child for layer in numbered for child in named.pop(layer.path)]
        children = [Node(node.root, f"{node.path}.{n}".lstrip("."), named[n]) for n in named]
        node.children = sorted(
            children, key=lambda n: -(n[cost] or 0) if fold else _natural(n.path)
        )
        pending += children
    return sorted(roots, key=lambda node: -(node[cost] or 0))


def _are_alike(layers: list[Node], cost: str) -> bool:
    if len(layers) < 2 or len({layer["class"] for layer in layers}) > 1:
        return False
    costs = [layer[cost] or 0 for layer in layers]
    return bool(max(costs) <= _OUTLIER * median_low(costs))


def _natural(path: str) -> Any:
    return [(len(part) * part.isdecimal(), part) for part in path.split(".")]
