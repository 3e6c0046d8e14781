"""What pairs of runs say about a fix, however often it is asked."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

Verdict = Literal["faster", "slower", "same", "unclear"]
Losses = Literal["identical", "close", "different"]

CONFIDENCE = 0.99
LEAST_CHANGE = 0.02  # a smaller one is not worth an edit
SAME_WITHIN = 0.05
# Of the normal mixture, in units of the noise. Small, so that a plain gain shows in four pairs.
_PRIOR_PRECISION = 0.05


class Estimate(NamedTuple):
    """Fractions of the time without the fix: -0.25 takes a quarter less."""

    change: float
    interval: tuple[float, float] | None  # None: too few pairs to bound it

    @property
    def verdict(self) -> Verdict:
        if self.interval is None:
            return "unclear"
        low, high = self.interval
        if high < 0 and self.change <= -LEAST_CHANGE:
            return "faster"
        if low > 0 and self.change >= LEAST_CHANGE:
            return "slower"
        return "same" if low >= -SAME_WITHIN and high <= SAME_WITHIN else "unclear"


def estimate(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """Each pair is a time without the fix and one with it.

    Student's interval holds only for a number of pairs that was fixed beforehand. This is its
    confidence sequence: the means that a scale-invariant mixture of likelihood ratios has not yet
    rejected. By Ville's inequality it holds at every look at once, for normal log ratios.
    """
    ratios = [math.log(after / before) for before, after in pairs]
    count, mean = len(ratios), statistics.fmean(ratios)
    weight = count + _PRIOR_PRECISION
    root = ((1 - CONFIDENCE) ** 2 * _PRIOR_PRECISION / weight) ** (1 / count)
    room = root * weight - _PRIOR_PRECISION
    if room <= 0:
        return Estimate(math.expm1(mean), None)
    radius = statistics.pstdev(ratios) * math.sqrt(weight * (1 - root) / room)
    return Estimate(math.expm1(mean), (math.expm1(mean - radius), math.expm1(mean + radius)))


def compare_losses(
    before: Sequence[float], after: Sequence[float], tolerance: float
) -> Losses | None:
    """`tolerance` is a fraction of the usual loss. None where there are none to compare."""
    pairs = list(zip(before, after, strict=False))
    if not pairs:
        return None
    unequal = [(a, b) for a, b in pairs if a != b and not (math.isnan(a) and math.isnan(b))]
    if not unequal:
        return "identical"
    usual = statistics.median([abs(a) for a, _ in pairs if math.isfinite(a)] or [0.0])
    close = all(
        math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance * usual) for a, b in unequal
    )
    return "close" if close else "different"
