"""Estimates the blocks that pile up between windows, where the ledger doesn't follow them.

What a line keeps in a window's steps, it is taken to keep in the steps up to the next window.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.blocks import NEVER, window_of
from torchblame.analysis.memory.cycles import collections_in
from torchblame.analysis.memory.ledger import Ledger
from torchblame.analysis.model.intervals import Ints
from torchblame.store.schema import LARGE_BLOCK_BYTES, NONE

_SCHEMA = dict.fromkeys(["stack", "bytes", "born_ns", "died_ns"], pl.Int64)
_LEAST_BYTES = 2**10  # a step
_MOST_LINES = 8


def unseen_blocks(
    ledger: Ledger, steps: pl.DataFrame, leaks: pl.DataFrame, cycles: pl.DataFrame
) -> pl.DataFrame:
    """`stack`, `bytes`, `born_ns` and `died_ns`: a row for each line and step."""
    if ledger.has_totals or steps.is_empty() or steps["observed"].all():
        return pl.DataFrame(schema=_SCHEMA)
    if ledger.whole:
        found = [*_small_blocks(ledger, steps)]
    else:
        found = [*_leaked(ledger, steps, leaks), *_uncollected(ledger, steps, cycles)]
    return pl.concat([pl.DataFrame(schema=_SCHEMA), *found])


def _rows(stack: int, size: float, born_ns: Ints, died_ns: Ints | int) -> pl.DataFrame:
    columns = np.broadcast_arrays(stack, round(size), born_ns, died_ns)
    return pl.DataFrame(list(columns), _SCHEMA, orient="col")


def _numbers(steps: pl.DataFrame) -> Ints:
    """How many steps each row stands for: a very long run keeps only some rows."""
    return np.diff(ints(steps, "step"), prepend=steps["step"][0]).clip(1)


def _out_of_sight(ledger: Ledger, steps: pl.DataFrame) -> Ints:
    """From when each step's blocks are missing: the ledger has them until their window ends."""
    ends = ints(steps, "end_ns")
    lost_ns = window_of(pl.DataFrame({"time_ns": ends}), ledger.edges)[1]
    return np.where(steps["observed"].to_numpy(), lost_ns, ends)


def _uncollected(
    ledger: Ledger, steps: pl.DataFrame, cycles: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    """Each step's blocks are taken to go with the next collection that frees tensors."""
    collections = ints(collections_in(ledger, steps), "time_ns")
    following = np.searchsorted(collections, ints(steps, "end_ns"))
    met = following < len(collections)
    born_ns, died_ns = _out_of_sight(ledger, steps)[met], collections[following[met]]
    for stack, size in cycles.select("stack", "step_bytes").iter_rows():
        rows = _rows(stack, size, born_ns, died_ns)
        rows = rows.with_columns(pl.col("bytes") * _numbers(steps)[met])
        yield rows.filter(pl.col("died_ns") > pl.col("born_ns"))


def _leaked(ledger: Ledger, steps: pl.DataFrame, leaks: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """With no ledger between windows, only a confirmed leak is known to go on."""
    ends, born_ns = ints(steps, "end_ns"), _out_of_sight(ledger, steps)
    lines = ledger.process.with_lines(ledger.blocks.filter("seen", ~pl.col("freed")))
    for leak in ledger.process.with_lines(leaks.filter("confirmed")).head(_MOST_LINES).to_dicts():
        made = lines.filter(
            pl.col("file").eq_missing(leak["file"]), pl.col("line").eq_missing(leak["line"])
        )
        since = (ends >= min(made["born_ns"], default=NEVER)) & (born_ns < NEVER)
        rows = _rows(leak["stack"], leak["growth_bytes"], born_ns[since], NEVER)
        yield rows.with_columns(pl.col("bytes") * _numbers(steps)[since])


def _small_blocks(ledger: Ledger, steps: pl.DataFrame) -> Iterator[pl.DataFrame]:
    ends, observed = ints(steps, "end_ns"), steps["observed"].to_numpy()
    edges = np.flatnonzero(np.diff(np.r_[False, observed, False]))
    windows = list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
    small = ledger.blocks.filter("seen", pl.col("bytes") < LARGE_BLOCK_BYTES, role=NONE)
    born, died = (np.searchsorted(ends, ints(small, end)) for end in ("born_ns", "died_ns"))
    # The first step sets things up, and the next step frees much of what any step leaves.
    small = small.with_columns(born=born, died=died).filter((born > 0) & (died > born + 2))
    by_line = ledger.process.with_lines(small).partition_by("file", "line")
    largest = sorted(by_line, key=lambda blocks: -blocks["bytes"].sum())[:_MOST_LINES]
    resident = steps["own_bytes"].forward_fill().fill_null(0).to_numpy()
    for blocks in largest:
        births = ints(blocks, "born")
        for (first, stop), (following, last) in pairwise([*windows, (len(ends), len(ends))]):
            kept = blocks[int(np.searchsorted(births, first)) : int(np.searchsorted(births, stop))]
            judged = stop - max(first, 1)
            if stop == following or kept["born"].n_unique() < max(2, judged - 2):
                continue
            size = int(kept["bytes"].sum()) / kept["born"].n_unique()
            if size < _LEAST_BYTES:
                continue
            gap = np.arange(stop, following)
            if not np.any((births >= following) & (births < last)):
                # It may have stopped anywhere in between, so the resident size must bear it out.
                rise = resident[stop:following].max() - resident[stop - 1]
                gap = gap[: max(round(rise / size), 0)]
            rows = _in_gap(kept, size, gap, ends)
            yield rows.with_columns(pl.col("bytes") * _numbers(steps)[gap]).filter(
                pl.col("died_ns") > pl.col("born_ns")
            )


def _in_gap(kept: pl.DataFrame, size: float, gap: Ints, ends: Ints) -> pl.DataFrame:
    """Blocks that died together were cleared at once. Otherwise each lives as long as the last."""
    stack, born, died, died_ns = kept.select("stack", "born", "died", "died_ns").row(-1)
    if kept["died"].n_unique() == 1:
        return _rows(stack, size, ends[gap], died_ns)
    return _rows(
        stack, size, ends[gap], np.r_[ends, NEVER][(gap + died - born).clip(max=len(ends))]
    )
