"""Tells a change from the spread between steps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]

FEWEST_STEPS = 3
_STRETCHES = 6
_MEDIAN_GAP = 0.954  # between two normal values, in standard deviations
_LONE_ERROR = 0.1  # of a figure from too few steps to have a spread
# In standard errors. Of many rows, some would pass the bar that suits the one step time.
STEP_BAR, ROW_BAR = 2.5, 3.5


class Estimate(NamedTuple):
    ms: float
    error: float | None  # one standard error; None with too few steps


def estimate(times: Times) -> Estimate:
    """The time a step, from each step's in order.

    It is the median of the steps with any, times their share: a few slow steps don't move it, and
    work that comes every tenth step still counts.
    """
    ran = times[times > 0]
    ms = float(np.median(ran)) * len(ran) / len(times) if len(ran) else 0.0
    if len(times) < FEWEST_STEPS:
        return Estimate(ms, None)
    is_steady = len(ran) == len(times)
    parts = stretches(times, len(times), np.median if is_steady else np.mean)
    return Estimate(ms, standard_error(parts, trimmed=is_steady))


def weighted_estimate(times: Times, weights: Times) -> Estimate:
    """Steps of one weight are of one kind, and each kind counts by the steps that it stands for."""
    ms, errors = 0.0, []
    for weight in np.unique(weights):
        alike = times[weights == weight]
        share, (part_ms, error) = weight * len(alike) / weights.sum(), estimate(alike)
        ms += share * part_ms
        errors.append(share * (_LONE_ERROR * part_ms if error is None else error))
    return Estimate(float(ms), math.hypot(*errors))


def stretches(times: Times, most: int, middle: Callable[[Times], Any] = np.median) -> Times:
    """A machine's speed wanders, so neighbouring steps are not independent. These nearly are."""
    return np.array([middle(part) for part in np.array_split(times, min(most, _STRETCHES))])


def error_from_neighbours(values: Times) -> float:
    """The standard error of their mean, which a jump or a drift in them doesn't inflate."""
    return float(np.median(np.abs(np.diff(values)))) / _MEDIAN_GAP / math.sqrt(len(values))


def standard_error(values: Times, trimmed: bool = True) -> float:
    count = len(values)
    if count < 5 or not trimmed:
        return float(values.std(ddof=1)) / math.sqrt(count)
    # Yuen's error of a trimmed mean, which one stall at either end doesn't inflate.
    ordered = np.sort(values)
    clipped = ordered.clip(ordered[1], ordered[-2])
    return math.sqrt(float(clipped.var()) * count / ((count - 2) * (count - 3)))


def mean_error(times: Times) -> float | None:
    """For figures known only as a mean over these steps."""
    if len(times) < FEWEST_STEPS:
        return None
    return float(times.std(ddof=1)) / math.sqrt(len(times))


def margin(before: float | None, after: float | None, bar: float) -> float | None:
    """How far apart two figures with these errors may be by chance."""
    return None if before is None or after is None else bar * math.hypot(before, after)
