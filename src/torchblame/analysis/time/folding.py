"""Folds repeated layers into one row each: `h.0.mlp` and `h.1.mlp` become `h.*.mlp`."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

import polars as pl

_SUMS = ("calls", "forward_ms", "backward_ms", "total_ms", "device_ms", "peak_bytes")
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
    below: dict[tuple[str, str | None], list[dict[str, Any]]] = defaultdict(list)
    for (root, path), row in rows.items():
        parent = path.rpartition(".")[0]
        while parent and (root, parent) not in rows:
            parent = parent.rpartition(".")[0]
        below[root, parent if path and (root, parent) in rows else None].append(row)

    def grow(root: str, path: str, members: list[dict[str, Any]]) -> Node:
        named = defaultdict(list)
        for member in members:
            for child in below.get((root, member["path"]), ()):
                named[child["path"].removeprefix(member["path"]).lstrip(".")].append(child)
        nodes = {name: Node(root, name, children) for name, children in named.items()}
        if fold and _repeat(numbered := [n for n in nodes.values() if n.path.isdecimal()], cost):
            named["*"] = [child for node in numbered for child in named.pop(node.path)]
        children = [grow(root, f"{path}.{name}".lstrip("."), named[name]) for name in named]
        children.sort(key=lambda node: -(node[cost] or 0) if fold else _natural(node.path))
        return Node(root, path, members, children)

    tops = [row for (_, parent), children in below.items() if parent is None for row in children]
    roots = [grow(row["root"], row["path"], [row]) for row in tops]
    return sorted(roots, key=lambda node: -(node[cost] or 0))


def _repeat(layers: list[Node], cost: str) -> bool:
    if len(layers) < 2 or len({layer["class"] for layer in layers}) > 1:
        return False
    costs = [layer[cost] or 0 for layer in layers]
    return bool(max(costs) <= _OUTLIER * median_low(costs))


def _natural(path: str) -> Any:
    return [(len(part) * part.isdecimal(), part) for part in path.split(".")]
