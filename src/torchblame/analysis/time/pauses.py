"""`Run.pauses`: what is known of a step's delays even when it isn't recorded."""

import polars as pl

from torchblame.analysis.model.stages import Outline
from torchblame.store.schema import SpanKind

PAUSES = pl.Schema({"rank": pl.Int64, "step": pl.Int64, "cause": pl.String, "ms": pl.Float64})

# Waiting for a core: inside the step, and between the stage's last step and this one.
QUEUED, QUEUED_BEFORE = "queued", "queued_before"
# No delays, but what they are judged by: the time on a core since the stage's last step, and what
# a fixed piece of work took at the step's end.
RUNNING, PROBE = "running", "probe"

_CAUSES = {int(SpanKind.GC): "gc", int(SpanKind.COMPILE): "compile", int(SpanKind.FETCH): "epoch"}


def find_pauses(process: Outline) -> pl.DataFrame:
    steps = process.steps.select("stage", "step", "start_ns", "end_ns").sort("start_ns")
    readers = {"spans": _spans, "step_cpu": _scheduling, "speed_probes": _probes}
    tables = process.process.tables
    parts = [read(process, steps) for table, read in readers.items() if tables[table].num_rows]
    if not parts:
        return pl.DataFrame(schema=PAUSES)
    rows = pl.concat(parts)
    sums = rows.filter(stage=process.stage).group_by("step", "cause").agg(ms=pl.sum("ns") / 1e6)
    rank = pl.lit(process.meta.rank or 0).alias("rank")
    return sums.select(rank, pl.all()).cast(PAUSES).sort("step", "cause")


def _spans(process: Outline, steps: pl.DataFrame) -> pl.DataFrame:
    spans = process.table("spans").filter(pl.col("kind").is_in(list(_CAUSES)))
    is_batch = (spans["kind"] == SpanKind.FETCH) & (process.text(spans["name"]) != "")
    cause = pl.col("kind").replace_strict(_CAUSES, return_dtype=pl.String)
    return (
        spans.filter(~is_batch)
        .select("kind", "dur_ns", time_ns=pl.col("start_ns") + pl.col("dur_ns") // 2)
        .sort("time_ns")
        .join_asof(steps, left_on="time_ns", right_on="start_ns")
        .filter(pl.col("time_ns") < pl.col("end_ns"))
        .select("stage", "step", cause=cause, ns="dur_ns")
    )


def _scheduling(process: Outline, steps: pl.DataFrame) -> pl.DataFrame:
    """The counters run on between steps, so a step after a gap gets only its part of them."""
    length = pl.col("end_ns") - pl.col("start_ns")
    steps = steps.with_columns(part=(length / pl.col("end_ns").diff()).clip(0, 1).fill_nan(None))
    rows = steps.join(process.table("step_cpu"), left_on="end_ns", right_on="time_ns")
    off_core = length - pl.col("running_ns") * pl.col("part")
    queued = pl.min_horizontal(pl.col("queued_ns") * pl.col("part"), off_core.clip(0))
    rows = rows.drop_nulls("part").with_columns(queued=queued.cast(pl.Int64))
    counters = "queued_ns", "running_ns"
    rows = rows.sort("end_ns").with_columns(pl.col(counters).cum_sum().name.prefix("all_"))
    queued, running = (
        pl.col(f"all_{name}").diff().over("stage").fill_null(pl.col(name)) for name in counters
    )
    figures = {QUEUED: pl.col("queued"), QUEUED_BEFORE: queued - pl.col("queued"), RUNNING: running}
    rows = rows.select("stage", "step", **figures)
    return rows.unpivot(index=["stage", "step"], variable_name="cause", value_name="ns")


def _probes(process: Outline, steps: pl.DataFrame) -> pl.DataFrame:
    rows = steps.join(process.table("speed_probes"), left_on="end_ns", right_on="time_ns")
    return rows.select("stage", "step", cause=pl.lit(PROBE), ns="dur_ns")
