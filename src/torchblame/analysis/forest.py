"""Sums over trees of any depth, in linear time and without recursion.

A forest is each node's parent: -1 at a root, and otherwise a node that comes before it.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Key = TypeVar("Key", bound=Hashable)


def with_descendants(parents: Sequence[int], own: NDArray[np.float64]) -> NDArray[np.float64]:
    """`own` has a value, or a row of them, for each node."""
    depths = [0] * len(parents)
    for node, parent in enumerate(parents):
        depths[node] = depths[parent] + 1 if parent >= 0 else 0
    order, above, sums = np.argsort(depths), np.array(parents, dtype=np.int64), own.copy()
    levels = np.split(order, np.cumsum(np.bincount(np.array(depths, dtype=np.int64)))[:-1])
    for nodes in reversed(levels[1:]):
        np.add.at(sums, above[nodes], sums[nodes])
    return sums


def outermost(
    parents: Sequence[int], keys_of: Callable[[int], Iterable[Key]]
) -> Iterator[tuple[int, Key]]:
    """Each node with those of its keys that no node above it has, so that recursion counts once.

    A node's keys are read until one is met that a node above has.
    """
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]  # the last has the roots
    for node, parent in enumerate(parents):
        children[parent].append(node)
    above: set[Key] = set()
    pending: list[int | list[Key]] = list(children[-1])
    while pending:
        top = pending.pop()
        if isinstance(top, list):  # on the way back up
            above.difference_update(top)
            continue
        keys = []
        for key in keys_of(top):
            if key in above:
                break
            keys.append(key)
            yield top, key
        above.update(keys)
        pending += [keys, *children[top]]


class ModulePaths:
    """The forest of modules, by their paths: `a.b` is in `a`, which is in the root's empty path."""

    def __init__(self, modules: Iterable[tuple[str, str]]) -> None:
        """`modules` are roots and paths. Those that contain them are added."""
        self.ids: dict[tuple[str, str], int] = {}
        self.parents: list[int] = []
        for root, path in modules:
            missing, outer = [], path
            while (root, outer) not in self.ids:
                missing.append(outer)
                if not outer:
                    break
                outer = outer.rpartition(".")[0]
            parent = self.ids.get((root, outer), -1)
            for inner in reversed(missing):
                self.parents.append(parent)
                parent = self.ids[root, inner] = len(self.ids)

    def nearest_above(self, wanted: Callable[[int], bool]) -> list[int]:
        """For each module, the innermost wanted one that contains it, or -1."""
        nearest: list[int] = []
        for parent in self.parents:
            nearest.append(parent if parent < 0 or wanted(parent) else nearest[parent])
        return nearest
