"""How much of a run's time the machine, rather than the program, may answer for.

It never changes a figure: it only widens the noise.
"""

import math
from typing import NamedTuple

import numpy as np

from torchblame.analysis.diff.noise import FEWEST_STEPS, Times

_CALM = 1.1  # a probe within this of the quickest ones met no rival
_SLOWEST = 2.0
# Dense arithmetic loses more to a rival on its physical core than the probe does.
_SENSITIVITY = 1.5
_LEAST_CALM_SHARE = 0.1


class Steps(NamedTuple):
    """Milliseconds for each step, in order."""

    wall: Times
    own: Times  # less the wait for a core
    running: Times  # on a core
    probe: Times  # what a fixed piece of work took then; NaN if unknown


class Slowed(NamedTuple):
    """Bounds on the logarithm of the factor by which the machine slowed a run."""

    least: float
    most: float


def quickest_probe(*sides: Steps) -> float:
    """NaN unless both sides were probed."""
    return float(np.min([np.quantile(side.probe, 0.1) for side in sides]))


def slowed_median(steps: Steps, quickest: float) -> Slowed:
    usual = np.median(steps.own)
    waiting = math.log(np.median(steps.wall) / usual)
    slowness = _slowness(steps, quickest)
    most = math.log(usual / np.median(_at_full_speed(steps, slowness)))
    calm = steps.own[slowness == 1]
    if len(calm) < max(FEWEST_STEPS, _LEAST_CALM_SHARE * len(slowness)):
        return Slowed(waiting, waiting + most)
    # The steps that met no rival show what the others lost.
    seen = min(max(math.log(usual / np.median(calm)), 0), most)
    return Slowed(waiting + seen, waiting + seen)


def slowed_sum(steps: Steps, quickest: float) -> Slowed:
    at_full_speed = _at_full_speed(steps, _slowness(steps, quickest))
    return Slowed(
        *(math.log(steps.wall.sum() / times.sum()) for times in (steps.own, at_full_speed))
    )


def _slowness(steps: Steps, quickest: float) -> Times:
    ratio = steps.probe / quickest
    return np.where(ratio > _CALM, np.minimum(ratio, _SLOWEST) ** _SENSITIVITY, 1.0)


def _at_full_speed(steps: Steps, slowness: Times) -> Times:
    """Sleep and I/O take no longer on a slow core."""
    return steps.own - np.minimum(steps.running, steps.own) * (1 - 1 / slowness)
