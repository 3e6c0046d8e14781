"""Names the rank that the others wait for, and the line where it loses the time."""

from dataclasses import dataclass

import polars as pl

# Below these, the scheduler's noise would name a rank in a balanced run.
_MIN_SHARE_OF_STEP = 0.1
_MIN_LOSS_MS = 1.0
_MIN_SHARE_OF_STEPS = 0.9
_MIN_SHARE_ON_LINE = 0.3
# Noise doesn't repeat to within a quarter in each of five steps, so such a loss may be smaller.
_STEADY_SHARE_OF_STEP, _STEADY_LOSS_MS, _STEADY_STEPS, _STEADY_FLOOR = 0.03, 5.0, 5, 0.75


@dataclass(frozen=True)
class Straggler:
    """Times are per step. The line's keys are None where no one line explains the loss."""

    rank: int
    loss_ms: float  # how much longer the other ranks stand still than this one
    steps: int  # compared
    late_steps: int  # of those, the ones in which the others waited for it
    phase: str | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    line_ms: float | None = None  # what the line takes on this rank beyond the others


def find_straggler(stalls: pl.DataFrame, step_ms: float, costs: pl.DataFrame) -> Straggler | None:
    """`stalls` has each rank's `stall_ms` in each `repeat` and `step`; `costs` are per step."""
    step = ["repeat", "step"]
    ranks = stalls.group_by("rank").agg(pl.median("stall_ms"), steps=pl.len())
    if ranks.height < 2:
        return None
    rank = ranks.sort("stall_ms", "rank")["rank"][0]
    others = stalls.filter(pl.col("rank") != rank).group_by(step).agg(others=pl.median("stall_ms"))
    losses = (
        stalls.filter(pl.col("rank") == rank)
        .join(others, on=step)
        .select(loss=pl.col("others") - pl.col("stall_ms"))
    )
    loss_ms, smallest = losses.select(pl.median("loss"), smallest=pl.min("loss")).row(0)
    if loss_ms is None:
        return None
    least = max(_MIN_LOSS_MS, _MIN_SHARE_OF_STEP * step_ms)
    if losses.height >= _STEADY_STEPS and smallest >= _STEADY_FLOOR * loss_ms:
        least = min(least, max(_STEADY_LOSS_MS, _STEADY_SHARE_OF_STEP * step_ms))
    late = int((losses["loss"] > least / 2).sum())
    if loss_ms < least or late < _MIN_SHARE_OF_STEPS * losses.height:
        return None
    # A host line that waits for a slow kernel takes longer too, but the kernel's line is the cause.
    for column in ("kernel_ms", "total_ms"):
        extra = _beyond_others(costs, column, rank)
        if extra.height and extra["line_ms"][0] >= _MIN_SHARE_ON_LINE * loss_ms:
            place = extra.row(0, named=True)
            return Straggler(rank, loss_ms, losses.height, late, **place)
    return Straggler(rank, loss_ms, losses.height, late)


def _beyond_others(costs: pl.DataFrame, column: str, rank: int) -> pl.DataFrame:
    # Hosts may keep the same code in different folders.
    key = ["name", "line", "function", "phase"]
    lines = (
        costs.drop_nulls(["file", column])
        .with_columns(name=pl.col("file").str.extract(r"([^/\\]*)$"))
        .group_by("rank", *key)
        .agg(pl.first("file"), ms=pl.sum(column))
    )
    mine = lines.filter(pl.col("rank") == rank).drop("rank")
    others = costs.select("rank").unique().filter(pl.col("rank") != rank)
    usual = (
        mine.select(key)
        .join(others, how="cross")
        .join(lines, on=["rank", *key], how="left", nulls_equal=True)
        .group_by(key)
        .agg(usual=pl.col("ms").fill_null(0).median())
    )
    return (
        mine.join(usual, on=key, nulls_equal=True)
        .with_columns(line_ms=pl.col("ms") - pl.col("usual"))
        .group_by("file", "line", "function")
        .agg(pl.col("phase").sort_by("line_ms").last(), pl.sum("line_ms"))
        .sort("line_ms", "file", "line", descending=[True, False, False])
    )
