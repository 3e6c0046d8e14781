"""How much each recorded step counts, so that a figure per step stands for all steps.

Recorded steps of about one length form a class, and every steady step belongs to the class nearest
its own length. A class then counts by its share of all steps, not of the recorded ones.
"""

import math

import numpy as np
import polars as pl
from numpy.typing import NDArray

_CLASS_WIDTH = math.log(1.5)  # steps of one kind differ by less
_NEIGHBOURS = 5  # on either side of a window, to see what recording adds

Floats = NDArray[np.float64]


def step_weights(steps: pl.DataFrame, length: pl.Expr) -> pl.Series:
    """For one process's steps of one stage, in order, with `warmup`, `observed` and `recorded`.

    The weights add up to the number of recorded steps, and are 0 for the others. They are all 1
    where the steps are alike, or all recorded.
    """
    recorded, observed = steps["recorded"].to_numpy(), steps["observed"].to_numpy()
    others = ~steps["warmup"].to_numpy() & ~recorded
    weights = recorded.astype(np.float64)
    if others.any() and recorded.any():
        logs = np.log(steps.select(length.cast(pl.Float64).clip(1e-9)).to_series().to_numpy())
        logs = logs - observed * _recording_cost(logs, recorded, others & ~observed)
        own_class, centres = _classes(logs[recorded])
        nearest = np.searchsorted((centres[1:] + centres[:-1]) / 2, logs[others])
        members = np.bincount(own_class)
        stood_for = members + np.bincount(nearest, minlength=len(centres))
        weights[recorded] = (stood_for * members.sum() / (members * stood_for.sum()))[own_class]
    return pl.Series("weight", weights)


def _recording_cost(logs: Floats, recorded: NDArray[np.bool_], plain: NDArray[np.bool_]) -> float:
    """By the lower median of the windows, since the pace may change right beside one."""
    rows, beside = np.flatnonzero(recorded), np.flatnonzero(plain)
    if not len(beside):
        return 0.0
    costs = []
    for window in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
        at = int(np.searchsorted(beside, window[0]))
        near = beside[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        costs.append(np.median(logs[window]) - np.median(logs[near]))
    return max(float(np.quantile(costs, 0.5, method="lower")), 0.0)


def _classes(logs: Floats) -> tuple[NDArray[np.int64], Floats]:
    """The class of each length, and each class's mean, ascending."""
    floors = [float(logs.min())]
    for length in np.sort(logs):
        if length > floors[-1] + _CLASS_WIDTH:
            floors.append(length)
    classes = np.searchsorted(floors, logs, "right") - 1
    return classes, (np.bincount(classes, logs) / np.bincount(classes)).astype(np.float64)
