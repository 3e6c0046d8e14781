"""Gives a main process's steps their `weight`."""

import polars as pl

from torchblame.analysis.device.pace import with_pace
from torchblame.analysis.model.stages import Outline
from torchblame.analysis.weights import step_weights

_UNIT = 10**12  # of `step_weights.trillionths`


def weighed_steps(process: Outline) -> pl.DataFrame:
    steps = process.steps
    if not process.meta.whole_run:
        # An excerpt holds no other steps for its own to stand for, unless it says so.
        stated = process.table("step_weights").unique("time_ns")
        found = steps.join(
            stated, left_on="end_ns", right_on="time_ns", how="left", maintain_order="left"
        )
        return steps.with_columns(pl.col("weight") * (found["trillionths"] / _UNIT).fill_null(1))
    rows = (steps["stage"] == process.stage).arg_true()
    paced = with_pace(steps, process.table("step_device"))[rows]
    weights = step_weights(paced, pl.col("finish_ns") - pl.col("begin_ns"))
    return steps.with_columns(steps["weight"].clone().scatter(rows, weights))


def stated_weights(process: Outline) -> pl.DataFrame:
    """The table `step_weights` for an excerpt of this process."""
    uneven = weighed_steps(process).filter("recorded", pl.col("weight") != 1)
    return uneven.select(time_ns="end_ns", trillionths=(pl.col("weight") * _UNIT).cast(pl.Int64))
