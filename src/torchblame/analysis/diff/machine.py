"""How much of a run's time the machine, rather than the program, may answer for.

It never changes a figure: it only widens the noise.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchblame.analysis.diff.noise import Times

_CALM = 1.1  # a probe within this of the quickest ones met no rival
_SLOWEST = 2.0
# Dense arithmetic loses more to a rival on its physical core than the probe does.
_SENSITIVITY = 1.5
_FASTEST = 0.1
_SPELL_UNPROBED, _SPELL_PROBED = 1.3, 1.1  # probes miss a rival for the cache or for memory
_NEARBY = 3  # steps on either side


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


def unseen_spell(quickest: float) -> float:
    """The logarithm of what a machine may do to the time on a core with no sign of it."""
    return math.log(_SPELL_UNPROBED if math.isnan(quickest) else _SPELL_PROBED)


def share_on_a_core(steps: Steps) -> float:
    return min(float(steps.running.sum() / steps.wall.sum()), 1.0)


def slowed_median(steps: Steps, quickest: float) -> float:
    """The logarithm of the factor by which the machine may have slowed the median step.

    Rivals only ever slow a step, so the fastest steps show what the others lost, and the probes
    what even those lost. A real change moves the fastest steps too.
    """
    slowness = _slowness(steps, quickest)
    usual, fastest = np.quantile(steps.own, [0.5, _FASTEST])
    by_probes = usual / np.median(_at_full_speed(steps, slowness))
    at_best = usual / np.median(
        _at_full_speed(steps, np.quantile(slowness, _FASTEST, keepdims=True))
    )
    unseen = math.exp(unseen_spell(quickest) * share_on_a_core(steps))
    spell = min(usual / fastest, max(by_probes / at_best, unseen))
    return math.log(np.median(steps.wall) / usual * spell * at_best)


def slowed_sum(steps: Steps, quickest: float) -> Slowed:
    at_full_speed = _at_full_speed(steps, _slowness(steps, quickest))
    return Slowed(
        *(math.log(steps.wall.sum() / times.sum()) for times in (steps.own, at_full_speed))
    )


def _slowness(steps: Steps, quickest: float) -> Times:
    ratio = steps.probe / quickest
    at_probes = np.where(ratio > _CALM, np.minimum(ratio, _SLOWEST) ** _SENSITIVITY, 1.0)
    # A probe is an instant, and a rival comes and goes within a step: the probes nearby count too.
    nearby = sliding_window_view(np.pad(at_probes, _NEARBY, "edge"), 2 * _NEARBY + 1)
    return np.asarray(nearby.mean(axis=1))


def _at_full_speed(steps: Steps, slowness: Times) -> Times:
    """Sleep and I/O take no longer on a slow core."""
    return steps.own - np.minimum(steps.running, steps.own) * (1 - 1 / slowness)
