"""`Run.summary` and `Run.steps`: how long the steps took."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import numpy as np
import polars as pl

from torchblame.analysis.device.pace import step_times
from torchblame.analysis.model.run import Summary
from torchblame.analysis.model.stages import Reduced

_NEIGHBOURS = 10  # steps on either side of a recorded one, to compare it with
_FEWEST_NEIGHBOURS = 3


def step_table(processes: list[Reduced]) -> pl.DataFrame:
    """A trace with no `ProfilerStep` has no steps, though its sums cover all of it."""
    return pl.concat(
        process.steps.filter((pl.col("found_by") != "run") | (process.meta.whole_run)).select(
            pl.lit(process.rank, pl.Int64).alias("rank"),
            "step",
            ((pl.col("start_ns") - process.meta.start_ns) / 1e6).alias("start_ms"),
            *step_times(),
            "warmup",
            "observed",
            "recorded",
            "weight",
        )
        for process in processes
    )


def summarise(processes: list[Reduced], steps: pl.DataFrame) -> Summary:
    ranks = len({process.rank for process in processes})
    by_rank = steps.partition_by("rank")
    warmup = steps.filter("warmup")
    backward_ns = sum(process.backward_ns for process in processes)
    linked_ns = sum(process.linked_backward_ns for process in processes)
    compile_ns = sum(int(process.compiles["dur_ns"].sum()) for process in processes)
    found_by = pl.concat(process.steps["found_by"] for process in processes)
    startups = defaultdict(list)
    for process in processes:
        if process.startup_ns is not None:
            startups[process.rank].append(process.startup_ns / 1e6)
    return Summary(
        seen=round((steps.height + sum(p.unlisted_steps for p in processes)) / ranks),
        recorded=round(int(steps["recorded"].sum()) / ranks),
        median_ms=_mean_over(by_rank, _median_ms),
        host_median_ms=_mean_over(by_rank, lambda steps: _median_ms(steps, "host_ms")),
        mean_ms=_mean_over(
            by_rank, lambda steps: float(_steady(steps)["total_ms"].to_numpy().mean())
        ),
        found_by=min(found_by.mode()) if steps.height else None,
        recorded_ms=sum(
            p.step_phases["weight"].dot(p.step_phases["total_ns"]) or 0 for p in processes
        )
        / 1e6
        / ranks,
        startup_ms=fmean(map(fmean, startups.values())) if startups else None,
        warmup=round(warmup.height / ranks),
        warmup_ms=float(warmup["total_ms"].sum()) / ranks,
        compile_ms=compile_ns / 1e6 / ranks if compile_ns else None,
        overhead=_mean_over(by_rank, _overhead),
        backward_linked=linked_ns / backward_ns if backward_ns else None,
    )


def _mean_over(
    ranks: list[pl.DataFrame], figure: Callable[[pl.DataFrame], float | None]
) -> float | None:
    known = [value for steps in ranks if (value := figure(steps)) is not None]
    return fmean(known) if known else None


def _steady(steps: pl.DataFrame) -> pl.DataFrame:
    return steps if steps["warmup"].all() else steps.filter(~pl.col("warmup"))


def _median_ms(steps: pl.DataFrame, column: str = "total_ms") -> float:
    return float(np.median(_steady(steps)[column].to_numpy()))


def _overhead(steps: pl.DataFrame) -> float | None:
    """Against the steps nearby, since a machine's speed drifts over a long run."""
    steady = steps.filter(~pl.col("warmup"))
    near = (
        pl.col("recorded")
        .cast(pl.Int8)
        .rolling_max(2 * _NEIGHBOURS + 1, center=True, min_samples=1)
    )
    plain = steady.filter(near > 0, ~pl.col("observed"))["total_ms"].to_numpy()
    recorded = steady.filter("recorded")["total_ms"].to_numpy()
    if len(plain) < _FEWEST_NEIGHBOURS or np.median(plain) <= 0:
        return None
    return float(np.median(recorded) / np.median(plain) - 1)
