"""Takes out the time that other programs took: when the loop was ready, but had no core."""

import dataclasses
from collections.abc import Iterator

import polars as pl

from torchblame.analysis.model import Notice
from torchblame.analysis.pauses import by_step
from torchblame.analysis.run import Run

_NOTABLE_SHARE = 0.05
_TOTAL = pl.col("total_ms")


def on_equal_terms(before: Run, after: Run) -> tuple[Run, Run, list[Notice]]:
    """A run that starts more workers or threads may be its own rival, so that is left in."""
    shares = _queued_share(before), _queued_share(after)
    if shares[0] is None or shares[1] is None or _demand(before) != _demand(after):
        return before, after, list(_notices(shares, "That is part of the figures"))
    notices = list(_notices(shares, "That is left out of the figures"))
    return _uncontended(before), _uncontended(after), notices


def _notices(shares: tuple[float | None, ...], treatment: str) -> Iterator[Notice]:
    sides = zip(("BEFORE", "AFTER"), shares, strict=True)
    busy = [f"{share:.0%} of {side}" for side, share in sides if (share or 0) >= _NOTABLE_SHARE]
    if busy:
        yield Notice(
            "machine-busy",
            f"the loop waited for a free core during {' and '.join(busy)}. {treatment}; a quiet "
            "machine gives better ones.",
        )


def _queued_share(run: Run) -> float | None:
    steps = run.steps.filter(~pl.col("warmup")).join(by_step(run.pauses, "queued"), on="step")
    return steps.select(pl.sum("queued") / _TOTAL.sum()).item() if steps.height else None


def _demand(run: Run) -> tuple[object, ...]:
    meta = run.metas[0]
    workers = sum(int(loader["num_workers"] or 0) for loader in meta.loaders)
    return meta.world_size, meta.torch_threads, meta.cpu_count, workers


def _uncontended(run: Run) -> Run:
    """Only what `diff` reads is corrected. A line that sleeps needs no core, and keeps its time."""
    own = pl.int_range(pl.len()).over("rank", "step").alias("start")
    queued = run.pauses.filter(cause="queued").select("rank", "step", own, queued="ms")
    steps = run.steps.with_columns(own).join(
        queued, on=["rank", "step", "start"], how="left", maintain_order="left"
    )
    steps = steps.with_columns(pl.col("queued").fill_null(0).clip(0, 0.99 * _TOTAL))

    recorded = steps.filter("recorded").group_by("step").agg(_TOTAL.mean(), pl.mean("queued"))
    asleep = recorded.join(by_step(run.pauses, "asleep"), on="step")["asleep"]
    asleep_ms = max(float(asleep.sum()), 0) / run.summary.divisor
    lost = (pl.col("queued") / (_TOTAL - asleep_ms).clip(pl.col("queued"))).fill_nan(0)
    rates = recorded.select("step", lost=lost)
    kept = 1 - (rates.select(pl.mean("lost")).item() or 0)

    # Sleeping happens outside operators.
    costs = run.costs.filter("loop", process="main")
    python_ms = float(costs["python_ms"].sum()) / run.summary.divisor
    sleeps = min(asleep_ms / python_ms, 1) if python_ms else 0
    awake = (1 - sleeps * pl.sum("python_ms") / _TOTAL.sum()).fill_nan(1)

    def corrected(rows: pl.DataFrame, parts: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
        rows = rows.join(
            parts.group_by(keys).agg(awake=awake), on=keys, how="left", nulls_equal=True
        )
        loss = (pl.col("lost") * pl.col("awake")).fill_null(0)
        return rows.join(rates, on="step", how="left").with_columns(_TOTAL * (1 - loss))

    return dataclasses.replace(
        run,
        steps=steps.with_columns(_TOTAL - pl.col("queued")),
        step_lines=corrected(run.step_lines, costs, ["file", "line", "function", "thread"]),
        step_phases=corrected(run.step_phases, costs.with_columns(name="phase"), ["name"]),
        costs=run.costs.with_columns(pl.col("python_ms") * (sleeps + (1 - sleeps) * kept)),
        modules=run.modules.with_columns(pl.col("forward_ms", "backward_ms") * kept),
    )
