"""What other programs did to the loop: its wait for a core, and the speed of that core.

They are part of every figure. This only says how far the figures can be trusted.
"""

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.time.pauses import PROBE, QUEUED, QUEUED_BEFORE, RUNNING


def steps_on_the_machine(run: Run) -> pl.DataFrame:
    """`Run.steps` with `queued_ms`, `queued_before_ms`, `running_ms` and the nearest `probe_ms`.

    `start` counts the starts of a job that was restarted, which has its step numbers twice.
    """
    keys = ["rank", "step", "start"]
    start = pl.int_range(pl.len()).over("rank", "step").alias("start")
    steps = run.steps.with_columns(start)
    cause = pl.col("cause")
    pauses = run.pauses.with_columns(start=pl.int_range(pl.len()).over("rank", "step", cause))
    by_cause = pauses.group_by(keys).agg(
        pl.when(cause == name).then("ms").max().alias(f"{name}_ms")
        for name in (QUEUED, QUEUED_BEFORE, RUNNING, PROBE)
    )
    steps = steps.join(by_cause, on=keys, how="left", maintain_order="left")
    return steps.with_columns(
        pl.col("queued_ms").fill_null(0).clip(0, 0.99 * pl.col("total_ms")),
        pl.col("queued_before_ms").fill_null(0),
        pl.col("probe_ms").backward_fill().forward_fill().over("rank"),
    )


def queued_share(run: Run) -> float:
    """Of the steady steps; 0 where the system doesn't count it."""
    steps = run.once(steps_on_the_machine).filter(~pl.col("warmup"))
    return float(steps.select((pl.sum("queued_ms") / pl.sum("total_ms")).fill_nan(0)).item())
