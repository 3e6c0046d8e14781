"""The change in step time."""

import numpy as np
import polars as pl

from torchblame.analysis.diff.noise import STEP_BAR, Times, estimate, margin
from torchblame.analysis.diff.results import StepChange
from torchblame.analysis.model.run import Run

_LEAST_CHANGE = 0.02
_FASTEST = 0.1


def step_change(before: Run, after: Run) -> StepChange:
    sides = _like_for_like(before, after)
    old, new = map(estimate, sides)
    change, by_chance = new.ms / old.ms - 1, margin(old.error, new.error, STEP_BAR)
    if by_chance is None:
        return StepChange(old.ms, new.ms, change, None, None)
    noise = max(by_chance / old.ms, _LEAST_CHANGE)
    # A slow spell of the machine moves the median, but a real change moves the fastest steps too.
    fastest = [float(np.quantile(times, _FASTEST)) for times in sides]
    if change and (fastest[1] / fastest[0] - 1) / change < 1 / 3:
        noise = max(noise, abs(change))
    return StepChange(old.ms, new.ms, change, abs(change) > noise, noise)


def _like_for_like(before: Run, after: Run) -> list[Times]:
    """Recording slows a step, so both sides use unrecorded steps, or both recorded ones."""
    kinds = [
        [_times(run, ~pl.col("warmup") & chosen) for run in (before, after)]
        for chosen in (~pl.col("observed"), pl.col("observed"))
    ]
    best = max(kinds, key=lambda sides: min(map(len, sides)))
    return best if min(map(len, best)) else [_any_times(run) for run in (before, after)]


def _any_times(run: Run) -> Times:
    for chosen in (~pl.col("warmup"), pl.lit(True)):
        if len(times := _times(run, chosen)):
            return times
    return np.array([run.summary.recorded_ms])  # a trace that marks no steps


def _times(run: Run, chosen: pl.Expr) -> Times:
    """The mean over ranks. A job that was started several times has its starts in a row."""
    start = pl.int_range(pl.len()).over("rank", "step")
    steps = run.steps.with_columns(start=start).filter(chosen, pl.col("total_ms") > 0)
    means = steps.group_by("start", "step").agg(pl.mean("total_ms")).sort("start", "step")
    return means["total_ms"].to_numpy()
