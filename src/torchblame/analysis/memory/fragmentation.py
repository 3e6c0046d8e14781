"""Finds the requests that made a GPU's allocator take more memory although it had room in all."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.memory.results import Saving, SavingKind
from torchblame.analysis.model.stages import Outline
from torchblame.store.schema import NONE


def forced_growth(allocs: pl.DataFrame) -> pl.DataFrame:
    """`stack` and `bytes`, from a window's `located` ledger."""
    reserved, total, size = pl.col("reserved_bytes"), pl.col("total_bytes"), pl.col("bytes")
    follows = (total - size == total.shift()) & (reserved.shift() != NONE)  # with no gap between
    had_room = reserved.shift() - total.shift() >= size
    rows = allocs.with_columns(rise=reserved.diff())
    rows = rows.filter(follows, had_room, size > 0, pl.col("rise") > 0)
    return rows.group_by("stack").agg(bytes=pl.sum("rise"))


def find_fragmentation(
    process: Outline, forced: pl.DataFrame, reserved_bytes: int, peak_bytes: int
) -> Iterator[Saving]:
    if forced.is_empty():
        return
    lines = process.with_lines(forced.with_columns(pl.col("stack").fill_null(NONE)))
    lines = lines.group_by("file", "line").agg(pl.sum("bytes")).sort("bytes", "file", "line")
    file, line, _ = lines.row(-1)
    spare = reserved_bytes - peak_bytes
    yield Saving(SavingKind.FRAGMENTS, spare, spare, reserved_bytes, file, line)
