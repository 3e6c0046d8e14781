"""The statistics, on simulated timings."""

import math
import random

import pytest

from torchblame.trial.evidence import Estimate, compare_losses, estimate


def simulate(generator, change, noise, most_pairs=40, stalls=0.0):
    """Looks after every pair, as `try` does. The machine drifts, and now and then stalls a run."""
    pairs, speed = [], 1.0

    def run(factor):
        stall = 1 + generator.random() if generator.random() < stalls else 1
        return speed * factor * stall * generator.lognormvariate(0, noise)

    while len(pairs) < most_pairs:
        speed *= generator.lognormvariate(0, 0.05)
        pairs.append((run(1), run(1 + change)))
        if (found := estimate(pairs)).verdict != "unclear":
            break
    return found, len(pairs)


@pytest.mark.parametrize(("noise", "stalls"), [(0.01, 0), (0.05, 0), (0.2, 0), (0.03, 0.1)])
def test_a_fix_that_does_nothing_is_hardly_ever_faster(noise, stalls):
    generator = random.Random(1)
    verdicts = [simulate(generator, 0, noise, 25, stalls)[0].verdict for _ in range(300)]
    assert verdicts.count("faster") <= 2


@pytest.mark.parametrize("change", [-0.1, -0.2, -0.5])
def test_every_gain_of_a_tenth_or_more_is_found(change):
    generator = random.Random(2)
    trials = [simulate(generator, change, 0.03) for _ in range(200)]
    assert {found.verdict for found, _ in trials} == {"faster"}
    assert sum(pairs for _, pairs in trials) / len(trials) < 9
    covered = [found.interval[0] <= change <= found.interval[1] for found, _ in trials]
    assert sum(covered) >= 196


def test_the_interval_is_where_the_mixture_reaches_a_hundred():
    ratios = [-0.1, -0.14, -0.08, -0.11, -0.2, -0.05]
    for edge in estimate([(1, math.exp(ratio)) for ratio in ratios]).interval:
        centred, weight = [ratio - math.log1p(edge) for ratio in ratios], len(ratios) + 0.05
        spread = weight * sum(x * x for x in centred)
        mixture = math.sqrt(0.05 / weight) * (spread / (spread - sum(centred) ** 2)) ** 3
        assert mixture == pytest.approx(100)


def test_three_pairs_decide_nothing():
    assert estimate([(2, 1)] * 3) == (pytest.approx(-0.5), None)


@pytest.mark.parametrize(
    ("change", "interval", "verdict"),
    [
        (-0.1, (-0.19, -0.01), "faster"),
        (0.1, (0.01, 0.2), "slower"),
        (-0.01, (-0.015, -0.005), "same"),
        (0.0, (-0.04, 0.04), "same"),
        (-0.1, (-0.2, 0.01), "unclear"),
    ],
)
def test_verdicts(change, interval, verdict):
    assert Estimate(change, interval).verdict == verdict


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([2.0, 1.0, math.nan], "identical"),
        ([2.0, 1.0001], "close"),
        ([2.0, 1.1], "different"),
        ([2.0, math.nan], "different"),
        ([], None),
    ],
)
def test_losses(after, expected):
    assert compare_losses([2.0, 1.0, math.nan], after, 1e-3) == expected
