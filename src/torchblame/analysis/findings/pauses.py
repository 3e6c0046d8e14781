"""What the recorder knows of a step even when it doesn't record it."""

import polars as pl

from torchblame.analysis.model import Linked
from torchblame.store.schema import SpanKind

PAUSES = pl.Schema({"rank": pl.Int64, "step": pl.Int64, "cause": pl.String, "ms": pl.Float64})

_CAUSES = {int(SpanKind.GC): "gc", int(SpanKind.COMPILE): "compile", int(SpanKind.FETCH): "epoch"}


def find_pauses(linked: Linked) -> pl.DataFrame:
    """Garbage collections, compilations and the turn of an epoch, by step of the stage."""
    spans = linked.table("spans").filter(pl.col("kind").is_in(list(_CAUSES)))
    is_batch = (spans["kind"] == SpanKind.FETCH) & (linked.text(spans["name"]) != "")
    steps = linked.steps.filter(stage=linked.stage).select("step", "start_ns", "end_ns")
    return (
        spans.filter(~is_batch)
        .select("kind", "dur_ns", time_ns=pl.col("start_ns") + pl.col("dur_ns") // 2)
        .sort("time_ns")
        .join_asof(steps.sort("start_ns"), left_on="time_ns", right_on="start_ns")
        .filter(pl.col("time_ns") < pl.col("end_ns"))
        .group_by("step", cause=pl.col("kind").replace_strict(_CAUSES, return_dtype=pl.String))
        .agg(ms=pl.sum("dur_ns") / 1e6)
        .select(pl.lit(linked.meta.rank or 0).alias("rank"), "step", "cause", "ms")
        .cast(PAUSES)
    )
