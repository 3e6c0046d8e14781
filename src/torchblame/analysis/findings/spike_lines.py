"""Finds the line that made a step slow, whether or not the step was recorded."""

import polars as pl

from torchblame.analysis.findings.whole_run import LINE, on_the_busiest_rank, stretch_lines
from torchblame.analysis.model.run import Run

_LEAST_PART = 1 / 3  # of a step's excess, for a line to be its cause
_MS, _STEP = pl.col("ms"), pl.col("step")


def causes(run: Run, steps: pl.DataFrame) -> pl.DataFrame:
    """step, file, line, and `rare`: whether the line runs only in slow steps.

    `steps` has `step`, `recorded`, `slow` and `excess_ms`.
    """
    times = _recorded_lines(run)
    if run.budget:
        long = stretch_lines(run, (pl.col("kind") == "long") & (pl.col("stage") == run.stage))
        numbers = run.budget.long_steps.select("rank", "stretch", "step")
        long = on_the_busiest_rank(long.join(numbers, on=["rank", "stretch"]), "step")
        times = pl.concat([times.join(long, on="step", how="anti"), long.select(times.columns)])
    lines = times.join(steps.filter("slow"), on="step").join(
        _usual(run, steps), on=LINE, how="left"
    )
    usual_ms = pl.col("usual_line_ms").fill_null(0)
    lines = lines.filter(_MS - usual_ms >= _LEAST_PART * pl.col("excess_ms")).with_columns(
        rare=pl.col("in_calm_steps").is_null() & (usual_ms <= _LEAST_PART * _MS)
    )
    # While one rank runs a rare line, the others wait as long in a usual one.
    ordered = lines.sort(~pl.col("rare"), usual_ms - _MS, *LINE)
    return ordered.unique("step", keep="first").select("step", *LINE, "rare")


def shared_cause(run: Run, steps: pl.DataFrame, excess_ms: float) -> tuple[str, int] | None:
    """For spikes too small to have counts of their own: a line that the calm steps never run."""
    if run.budget is None:
        return None
    lines = on_the_busiest_rank(stretch_lines(run, _is_ordinary(run)))
    rare = lines.join(_calm_lines(run, steps), on=LINE, how="anti").filter(excess_ms / 2 <= _MS)
    return (rare["file"][0], rare["line"][0]) if rare.height else None


def _is_ordinary(run: Run) -> pl.Expr:
    return (pl.col("kind") == "usual") & (pl.col("stage") == run.stage)


def _recorded_lines(run: Run) -> pl.DataFrame:
    lines = run.step_lines.filter(process="main").drop_nulls("file")
    keys = "step", "file", pl.col("line").cast(pl.Int64)
    return lines.group_by(keys).agg(ms=pl.sum("total_ms"))


def _calm_lines(run: Run, steps: pl.DataFrame) -> pl.DataFrame:
    calm = steps.filter("recorded", ~pl.col("slow"))["step"]
    lines = _recorded_lines(run).filter(_STEP.is_in(calm.implode())).group_by(LINE)
    return lines.agg(usual_line_ms=_MS.sum() / len(calm), in_calm_steps=pl.lit(True))


def _usual(run: Run, steps: pl.DataFrame) -> pl.DataFrame:
    """Each line's time in a step that isn't slow."""
    usual = _calm_lines(run, steps)
    if run.budget is None:
        return usual
    count = max(int(run.budget.stretches.filter(_is_ordinary(run))["steps"].sum()), 1)
    sampled = stretch_lines(run, _is_ordinary(run)).group_by(LINE).agg(sampled=_MS.sum() / count)
    both = usual.join(sampled, on=LINE, how="full", coalesce=True)
    return both.with_columns(pl.coalesce("usual_line_ms", "sampled")).drop("sampled")
