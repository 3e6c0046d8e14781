"""The stored tables about settings and loaders, cut to what can be judged."""

import polars as pl

from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Outline

_TIME = pl.col("time_ns")


def tables(process: Outline) -> dict[str, pl.DataFrame]:
    return {
        "setting_calls": process.table("setting_calls").sort("time_ns"),
        "restarts": _restarts(process),
        "padding": _padding(process),
    }


def _restarts(process: Outline) -> pl.DataFrame:
    warm_ns = process.steps.filter(~pl.col("warmup"))["start_ns"].min()
    starts = process.table("worker_starts").sort("time_ns")
    is_again = pl.int_range(pl.len()).over("dataset") > 0
    restarts = starts.filter(is_again, pl.lit(warm_ns, pl.Int64) <= _TIME + pl.col("wait_ns"))
    frames = process.stacks.select(init_file="frame_file", init_line="frame_line")
    return restarts.with_columns(gather(frames, restarts["init_stack"])).drop("init_stack")


def _padding(process: Outline) -> pl.DataFrame:
    steps = process.steps.select("start_ns", "stage").sort("start_ns")
    batches = process.table("padding").sort("time_ns")
    batches = batches.join_asof(steps, left_on="time_ns", right_on="start_ns")
    return batches.filter(stage=process.stage).drop("start_ns", "stage")
