"""Finds the lines of a GPU's blocks that are older than the window in which they are live.

A ledger loses sight of its blocks between windows. But weights, optimizer state and data stay where
they are, so a block that an earlier window left behind explains what is at its address later.
"""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Intervals, union
from torchblame.store.schema import NONE, Role

_ROUNDING_BYTES = 1 << 20  # a census has a storage's size, and the ledger that of its larger block
_ORIGIN = ["stack", "owner", "kind", "phase"]


def with_older_blocks(
    live: pl.DataFrame, blocks: pl.DataFrame, time_ns: int, total_bytes: int, step_ends: pl.Series
) -> pl.DataFrame:
    """The `live` ones of `blocks`, with what earlier windows can add within the allocator's total.

    `step_ends` are those of the observed steps, in order.
    """
    left = _left_behind(blocks.filter(pl.col("born_ns") <= time_ns), time_ns)
    if left.is_empty():
        return live
    if (explained := _with_origins(live, left))["bytes"].sum() <= total_bytes:
        live = explained
    others = left.filter(~_overlaps(left, live))
    # What a window's last step made is usually the next step's to free.
    later_steps = step_ends.search_sorted(others["died_ns"]).cast(pl.Int64)
    later_steps -= step_ends.search_sorted(others["born_ns"]).cast(pl.Int64)
    is_workspace = others["role"] == Role.CUBLAS_WORKSPACE
    room = total_bytes - live["bytes"].sum()
    # If they don't all fit, some were freed out of sight, and there is no telling which.
    for kept in (others.filter((later_steps > 1) | is_workspace), others.filter(is_workspace)):
        if kept["bytes"].sum() <= room:
            return pl.concat([live, kept])
    return live


def _left_behind(blocks: pl.DataFrame, time_ns: int) -> pl.DataFrame:
    """For each address, the last block made there, if it was never seen to be freed."""
    ended = pl.col("died_ns") <= time_ns
    is_known = pl.col("seen") | (pl.col("role") == Role.CUBLAS_WORKSPACE)
    last = blocks.filter(ended, is_known | pl.col("freed")).sort("died_ns", maintain_order=True)
    return last.unique("address", keep="last", maintain_order=True).filter(~pl.col("freed"))


def _with_origins(live: pl.DataFrame, left: pl.DataFrame) -> pl.DataFrame:
    """For those that are known only by a census or by their free."""
    earlier = left.select("address", pl.col("bytes", "role", *_ORIGIN).name.prefix("earlier_"))
    rounding = pl.col("earlier_bytes") - pl.col("bytes")
    same = ~pl.col("seen") & rounding.is_between(0, _ROUNDING_BYTES)

    def inherit(column: str, when: pl.Expr) -> pl.Expr:
        return pl.when(when).then(f"earlier_{column}").otherwise(column).alias(column)

    return (
        live.join(earlier, on="address", how="left", maintain_order="left")
        .with_columns(
            *(inherit(column, same) for column in ("bytes", *_ORIGIN)),
            inherit("role", same & (pl.col("role") == NONE)),
        )
        .select(live.columns)
    )


def _overlaps(blocks: pl.DataFrame, others: pl.DataFrame) -> Flags:
    start = ints(others, "address")
    taken = union(Intervals(start, start + ints(others, "bytes")))
    first = ints(blocks, "address")
    following = np.searchsorted(taken.end, first, side="right")
    next_taken = np.r_[taken.start, np.iinfo(np.int64).max][following]
    overlaps: Flags = next_taken < first + ints(blocks, "bytes")
    return overlaps
