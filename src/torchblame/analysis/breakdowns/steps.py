"""The steps, as the mean over ranks."""

import polars as pl

from torchblame.analysis.breakdowns.long_steps import longest_steps
from torchblame.analysis.model.run import Run

# Of steps in order. A later step that compiles is marked as warm-up too, but its time counts.
AFTER_WARM_UP = (~pl.col("warmup")).cum_max()
_SPIKE = 2  # times the median step


def step_history(run: Run) -> pl.DataFrame:
    """step, ms, and its `state`: "warm-up", "recorded" or "timed"."""
    state = (
        pl.when(pl.col("warmup").any())
        .then(pl.lit("warm-up"))
        .when(pl.col("recorded").any())
        .then(pl.lit("recorded"))
        .otherwise(pl.lit("timed"))
    )
    return run.steps.group_by("step").agg(ms=pl.mean("total_ms"), state=state).sort("step")


def spikes(run: Run) -> pl.DataFrame:
    """The steps that stand out, each with the line behind it: step, file, line, line_ms."""
    known = [_recorded_spikes(run)]
    if run.budget:
        long = longest_steps(run.budget).filter(stage=run.stage).drop_nulls("file")
        known.insert(0, long.select("step", "file", "line", "line_ms"))
    found = pl.concat(known, how="vertical_relaxed")
    # One rank's long step is every rank's, and the others spend it where they wait for that one.
    waiting = run.rank_comparison.wait_lines.select(
        "file", pl.col("line").cast(found.schema["line"]), waits=True
    )
    found = found.join(waiting.unique(), on=["file", "line"], how="left")
    found = found.sort(pl.col("waits").is_not_null(), -pl.col("line_ms"), "file", "line")
    return found.unique("step", keep="first").drop("waits").sort("step")


def _recorded_spikes(run: Run) -> pl.DataFrame:
    """The long recorded steps, with the lines that have much of their extra time."""
    lines = run.step_lines.filter(process="main").drop_nulls("file")
    in_loop = run.lines.filter("loop", process="main").select("thread")
    lines = lines.join(in_loop, on="thread", how="semi")
    steps = lines["step"].n_unique()
    lines = lines.group_by("step", "file", "line").agg(line_ms=pl.sum("total_ms"))
    usual = pl.when(2 * pl.len() > steps).then(pl.median("line_ms")).otherwise(0)
    excess = pl.col("line_ms") - usual.over("file", "line")
    recorded = step_history(run).filter(state="recorded")
    over = pl.col("ms") - pl.median("ms")
    long = recorded.with_columns(over=over).filter(pl.col("ms") > _SPIKE * pl.median("ms"))
    lines = lines.with_columns(excess=excess).join(long.select("step", "over"), on="step")
    return lines.filter(pl.col("excess") > pl.col("over") / 3).drop("excess", "over")


def phases_per_step(run: Run) -> pl.DataFrame:
    """name, ms, device_ms. The `ms` add up to `phases_ms`."""
    steps = run.summary.divisor
    return run.phases.select("name", pl.col("device_ms") / steps, ms=pl.col("total_ms") / steps)


def phases_ms(run: Run) -> float:
    """The step that phases, lines and modules describe."""
    return run.summary.recorded_ms / run.summary.divisor
