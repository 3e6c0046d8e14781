"""The steps, as the mean over ranks."""

import polars as pl

from torchblame.analysis.model.run import Run

# Of steps in order. A later step that compiles is marked as warm-up too, but its time counts.
AFTER_WARM_UP = (~pl.col("warmup")).cum_max()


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


def phases_per_step(run: Run) -> pl.DataFrame:
    """name, ms, device_ms. The `ms` add up to `phases_ms`."""
    steps = run.summary.divisor
    return run.phases.select("name", pl.col("device_ms") / steps, ms=pl.col("total_ms") / steps)


def phases_ms(run: Run) -> float:
    """The step that phases, lines and modules describe."""
    return run.summary.recorded_ms / run.summary.divisor


def around_steps_ms(run: Run) -> float:
    """The part of `phases_ms` that a trace has before its first step and after its last."""
    if run.whole_run or run.step_phases.is_empty():
        return 0.0
    return phases_ms(run) - float(run.step_phases["total_ms"].sum()) / run.summary.divisor
