"""Chooses the few recorded steps whose graphs stand for all."""

import numpy as np
import polars as pl

from torchblame.analysis.device.pace import with_pace
from torchblame.analysis.model.stages import Outline

_ON_CPU, _ON_DEVICE = 16, 5  # a graph with kernels is hundreds of times as large
_OF_ALL_RANKS = 32  # graphs in all, as far as each rank still has one
_SCATTER = 0.6180339887  # multiples of it are spread evenly, however many are taken


def choose_steps(process: Outline) -> pl.DataFrame:
    """Rows of `steps` with their `row`, their pace, and as `weight` the steps they stand for."""
    steps = with_pace(process.steps, process.table("step_device")).with_row_index("row")
    steps = steps.filter("recorded", pl.col("finish_ns") > pl.col("begin_ns"))
    most = _ON_CPU
    if steps["device"].any():
        steps, most = steps.filter("device"), _ON_DEVICE
    ranks = process.meta.world_size or 1
    most = min(most, max(_OF_ALL_RANKS // ranks, 1 if ranks > _OF_ALL_RANKS else 3))
    if steps.height <= most:
        return steps
    if ranks > 1:  # they must choose alike, and have only the steps' numbers in common
        return steps.bottom_k(most, by=pl.col("step") * _SCATTER % 1).sort("row")
    return _by_time(steps, most)


def _by_time(steps: pl.DataFrame, most: int) -> pl.DataFrame:
    """Each stands for an equal part of the time, so a rare kind of step counts if it is long."""
    steps = steps.with_columns(length=pl.col("finish_ns") - pl.col("begin_ns")).sort(
        "length", "row"
    )
    lengths = steps["length"].to_numpy()
    reached = np.cumsum(lengths * steps["weight"].to_numpy())
    part = reached[-1] / most
    picks = np.searchsorted(reached, (np.arange(most) + 0.5) * part)
    rows, counts = np.unique(picks, return_counts=True)
    return steps[rows].with_columns(weight=counts * part / lengths[rows]).sort("row")
