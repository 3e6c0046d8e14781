"""How much each recorded step counts, so that a figure per step stands for all steps.

Recorded steps of about one length form a class, and every steady step belongs to the class nearest
its own length. A class then counts by its share of all steps, not of the recorded ones.

Windows grow rarer as a run goes on, so where a class's pace drifts it is divided again, into eras.
"""

import math

import numpy as np
import polars as pl
from numpy.typing import NDArray

_CLASS_WIDTH = math.log(1.5)  # steps of one kind differ by less
_ERA_WIDTH = math.log(1.15)  # a shift of pace that gets a window of its own
_FEWEST_FOR_ERAS = 300  # steps; up to here, windows lie evenly
_NEIGHBOURS = 5  # on either side of a window, to see what recording adds

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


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
        own_class, centres = _classes(logs[recorded], _CLASS_WIDTH)
        rows, other_rows = np.flatnonzero(recorded), np.flatnonzero(others)
        nearest = _nearest(centres, logs[others])
        for number in range(len(centres)):
            members = rows[own_class == number]
            weights[members] = _stood_for(members, other_rows[nearest == number], logs)
        weights = weights * len(rows) / (len(rows) + len(other_rows))
        weights = weights.round(12)  # so that equal ones are exactly 1
    return pl.Series("weight", weights)


def _stood_for(members: Ints, others: Ints, logs: Floats) -> Floats:
    """For each recorded step of one class: itself, and its share of the others in its era."""
    if len(others) < _FEWEST_FOR_ERAS:
        return np.full(len(members), 1 + len(others) / len(members))
    windows = _windows(members)
    window_of = _nearest(np.array([window.mean() for window in windows]), others)
    around = np.split(others, np.searchsorted(window_of, np.arange(1, len(windows))))
    paces = [np.median(logs[np.r_[own, near]]) for own, near in zip(windows, around, strict=True)]
    era_of, eras = _classes(np.array(paces), _ERA_WIDTH)
    own_era = np.repeat(era_of, [len(window) for window in windows])
    shares: Floats = 1 + np.bincount(era_of[window_of], minlength=len(eras)) / np.bincount(own_era)
    return shares[own_era]


def _windows(rows: Ints) -> list[Ints]:
    return np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)


def _nearest(ascending: Floats, values: Floats | Ints) -> Ints:
    return np.searchsorted((ascending[1:] + ascending[:-1]) / 2, values)


def _recording_cost(logs: Floats, recorded: NDArray[np.bool_], plain: NDArray[np.bool_]) -> float:
    """By the lower median of the windows, since the pace may change right beside one."""
    rows, beside = np.flatnonzero(recorded), np.flatnonzero(plain)
    if not len(beside):
        return 0.0
    costs = []
    for window in _windows(rows):
        at = int(np.searchsorted(beside, window[0]))
        near = beside[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        costs.append(np.median(logs[window]) - np.median(logs[near]))
    return max(float(np.quantile(costs, 0.5, method="lower")), 0.0)


def _classes(logs: Floats, width: float) -> tuple[Ints, Floats]:
    """The class of each length, and each class's mean, ascending."""
    floors = [float(logs.min())]
    for length in np.sort(logs):
        if length > floors[-1] + width:
            floors.append(length)
    classes = np.searchsorted(floors, logs, "right") - 1
    return classes, (np.bincount(classes, logs) / np.bincount(classes)).astype(np.float64)
