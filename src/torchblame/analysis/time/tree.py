"""Joins the call trees of several processes into one, and walks it."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Ints, at
from torchblame.store.schema import NONE

_LINKS = ("parent", "blamed", "caller")
_IDENTITY = ("frame_file", "frame_line", "frame_function", "root", "path")


class SharedTree:
    """Equal paths get one id, whichever process they come from."""

    def __init__(self) -> None:
        self._ids: dict[tuple[object, ...], int] = {}
        self._parts: list[pl.DataFrame] = []

    def add(self, stacks: pl.DataFrame, *tables: pl.DataFrame) -> list[pl.DataFrame]:
        """Take in the stacks that `tables` use, and return those tables with the shared ids."""
        parent = ints(stacks, "parent")
        needed = np.zeros(len(stacks) + 1, dtype=bool)
        needed[NONE] = True
        rows = np.unique(np.concatenate([ints(table, "stack") for table in tables]))
        while len(rows := rows[~needed[rows]]):
            needed[rows] = True
            rows = np.unique(np.r_[parent[rows], ints(stacks, "blamed")[rows]])

        rows = np.flatnonzero(needed[:-1])
        shared, new = [NONE] * len(needed), []
        identities = stacks.select("parent", *_IDENTITY)[rows].iter_rows()
        for row, (above, *identity) in zip(rows.tolist(), identities, strict=True):
            count = len(self._ids)
            shared[row] = self._ids.setdefault((shared[above], *identity), count)
            if shared[row] == count:
                new.append(row)
        ids = np.array(shared)
        if new or not self._parts:
            self._parts.append(_renumbered(stacks[np.array(new, dtype=np.int64)], _LINKS, ids))
        return [_renumbered(table, ["stack"], ids) for table in tables]

    def table(self) -> pl.DataFrame:
        return pl.concat(self._parts, rechunk=True)


def _renumbered(rows: pl.DataFrame, columns: Sequence[str], ids: Ints) -> pl.DataFrame:
    rows = rows.clone()
    for name in columns:  # needs no query, of which a large job would make thousands
        rows.replace_column(rows.get_column_index(name), pl.Series(name, ids[ints(rows, name)]))
    return rows


def ancestors(stacks: pl.DataFrame, of: pl.Series, wanted: Flags) -> pl.DataFrame:
    """`stack` and `above`: each of `of` with every wanted stack on its path, itself included."""
    parent = ints(stacks, "parent")
    stack: Ints = of.unique().to_numpy().astype(np.int64)
    above = stack = stack[stack >= 0]
    pairs = [(stack[:0], stack[:0])]
    while len(stack):
        pairs.append((stack[wanted[above]], above[wanted[above]]))
        above = at(parent, above)
        stack, above = stack[above >= 0], above[above >= 0]
    columns = (np.concatenate(column) for column in zip(*pairs, strict=True))
    return pl.DataFrame(dict(zip(("stack", "above"), columns, strict=True)))
