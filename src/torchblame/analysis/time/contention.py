"""Takes out the time that other programs took: when the loop was ready, but had no core."""

import dataclasses

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.time.pauses import by_step

_NEGLIGIBLE_SHARE = 0.005
_TOTAL = pl.col("total_ms")


def queued_share(run: Run) -> float | None:
    """Of the steady steps; None where the system doesn't count it."""
    steps = run.steps.filter(~pl.col("warmup")).join(by_step(run.pauses, "queued"), on="step")
    return steps.select(pl.sum("queued") / _TOTAL.sum()).item() if steps.height else None


def uncontended(run: Run) -> Run:
    """Corrects `steps`, `step_lines`, `step_phases`, `modules` and the loop's `costs`.

    The wait is shared out by time awake, since a line that sleeps needs no core.
    """
    if (queued_share(run) or 0) < _NEGLIGIBLE_SHARE:
        return run
    start = pl.int_range(pl.len()).over("rank", "step").alias("start")
    queued = run.pauses.filter(cause="queued").select("rank", "step", start, queued="ms")
    steps = run.steps.with_columns(start).join(
        queued, on=["rank", "step", "start"], how="left", maintain_order="left"
    )
    steps = steps.with_columns(pl.col("queued").fill_null(0).clip(0, 0.99 * _TOTAL))

    recorded = steps.filter("recorded").group_by("step").agg(_TOTAL.mean(), pl.mean("queued"))
    asleep = recorded.join(by_step(run.pauses, "asleep"), on="step")["asleep"]
    asleep_ms = max(float(asleep.sum()), 0) / run.summary.divisor
    awake_ms = (_TOTAL - asleep_ms).clip(pl.col("queued")).clip(1e-9)
    rates = recorded.select("step", lost=pl.col("queued") / awake_ms)
    lost = recorded.select((pl.sum("queued") / awake_ms.sum()).fill_nan(0)).item()

    in_loop = pl.col("loop") & (pl.col("process") == "main")
    costs = run.costs.with_columns(awake_ms=_TOTAL - _asleep(run, in_loop, asleep_ms))

    def corrected(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
        awake = (pl.sum("awake_ms") / _TOTAL.sum()).fill_nan(1)
        parts = costs.filter(in_loop).with_columns(name="phase").group_by(keys).agg(awake=awake)
        rows = rows.join(parts, on=keys, how="left", nulls_equal=True)
        loss = (pl.col("lost") * pl.col("awake")).fill_null(0)
        return rows.join(rates, on="step", how="left").with_columns(_TOTAL * (1 - loss))

    loss = in_loop * lost
    awake_python = pl.col("awake_ms") - pl.col("op_ms") - pl.col("backward_ms")
    return dataclasses.replace(
        run,
        steps=steps.select(run.steps.columns).with_columns(_TOTAL - steps["queued"]),
        step_lines=corrected(run.step_lines, ["file", "line", "function", "thread"]),
        step_phases=corrected(run.step_phases, ["name"]),
        modules=run.modules.with_columns(pl.col("forward_ms", "backward_ms") * (1 - lost)),
        costs=costs.with_columns(
            pl.col("op_ms", "backward_ms", "recompute_ms") * (1 - loss),
            pl.col("python_ms") - loss * awake_python,
            _TOTAL - loss * pl.col("awake_ms"),
        ),
    )


def _asleep(run: Run, in_loop: pl.Expr, asleep_ms: float) -> pl.Expr:
    """Each cost's part of the sleep, which is outside operators and mostly in the long stays."""
    python = pl.col("python_ms") * in_loop
    part = (python**2 / (python**2).sum()).fill_nan(0)
    return pl.min_horizontal(python, part * asleep_ms * run.summary.divisor)
