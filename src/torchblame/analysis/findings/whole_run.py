"""What the budget says of the time that the recorded steps don't show."""

import re

import polars as pl

from torchblame.analysis.breakdowns.steps import AFTER_WARM_UP
from torchblame.analysis.model.run import Run

LINE = ["file", "line"]

_WAITS_FOR_RANK = re.compile(r"\.wait\(|barrier\(|\b(send|recv)\(")


def steady_time(run: Run) -> tuple[float, float]:
    """All time after warm-up in milliseconds, and the steps made in it."""
    if run.budget and run.budget.steady_ms and run.budget.steady_steps:
        return run.budget.steady_ms, run.budget.steady_steps
    steps, ranks = run.steps.filter(AFTER_WARM_UP.over("rank")), max(run.ranks.height, 1)
    if not run.whole_run or steps.is_empty():
        return run.summary.recorded_ms, run.summary.divisor
    return float(steps["total_ms"].sum()) / ranks, steps.height / ranks


def stretch_lines(run: Run, chosen: pl.Expr) -> pl.DataFrame:
    """The budget's lines in the `chosen` stretches, each beside the columns of its stretch.

    `ms` is the line's time. Lines that only wait for other ranks are left out: they are no cause.
    """
    if run.budget is None:
        raise ValueError("the run has no budget")
    lines = run.budget.stretch_lines.drop_nulls("file")
    lines = lines.select("rank", "stretch", "file", pl.col("line").cast(pl.Int64), ms="total_ms")
    places = lines.select(LINE).unique()
    waits = pl.Series([waits_for_ranks(run, *place) for place in places.rows()], dtype=pl.Boolean)
    lines = lines.join(places.filter(waits), on=LINE, how="anti")
    return lines.join(run.budget.stretches.filter(chosen), on=["rank", "stretch"])


def on_the_busiest_rank(lines: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """`stretch_lines` summed, costliest first. What one rank does alone holds up all of them."""
    sums = lines.group_by("rank", *LINE, *keys).agg(pl.sum("ms"))
    ordered = sums.sort(-pl.col("ms"), *LINE, "rank")
    return ordered.unique([*LINE, *keys], keep="first", maintain_order=True)


def outside_steps(run: Run) -> pl.Expr:
    """Of a stretch: whether it lies between the reported stage's steps."""
    return pl.col("stage").ne_missing(run.stage)


def waits_for_ranks(run: Run, file: str, line: int) -> bool:
    several = (run.metas[0].world_size or 1) > 1
    return several and bool(_WAITS_FOR_RANK.search(source_line(run, file, line)))


def source_line(run: Run, file: str | None, line: int | None) -> str:
    lines = run.sources.get(file or "", "").split("\n")
    return lines[line - 1].strip() if line and 0 < line <= len(lines) else ""
