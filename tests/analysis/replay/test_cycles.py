"""The slowest cycle of a repeating graph."""

import random

import numpy as np
import pytest

from torchblame.analysis.replay.cycles import Repeating


def slowest(size, edges):
    """Each edge is its source, its target, its laps and its work."""
    source, target, laps, work = np.array(edges).T
    return Repeating(size, source, target, laps).slowest_cycle(work.astype(float))


def every_period(edges, start, at, seen=(), work=0, laps=0):
    for source, target, more_laps, more_work in edges:
        if source == at and target == start:
            yield (work + more_work) / (laps + more_laps)
        elif source == at and target > start and target not in seen:
            further = (*seen, target), work + more_work, laps + more_laps
            yield from every_period(edges, start, target, *further)


@pytest.mark.parametrize("seed", range(40))
def test_it_is_the_slowest_of_all_cycles(seed):
    chance, size = random.Random(seed), 7
    edges = [(0, 0, 1, 1)]
    for _ in range(16):
        source, target = chance.randrange(size), chance.randrange(size)
        laps = 0 if source < target else chance.randint(1, 3)
        edges.append((source, target, laps, chance.randrange(1, 1000)))
    expected = max(period for start in range(size) for period in every_period(edges, start, start))
    cycle = slowest(size, edges)
    assert cycle.period_ns == pytest.approx(expected)
    assert sum(edges[edge][3] for edge in cycle.edges) / cycle.laps == pytest.approx(expected)


def test_moments_that_wait_for_each_other_within_a_step_are_cut_apart():
    edges = [(0, 1, 0, 10), (1, 2, 0, 20), (2, 1, 0, 5), (2, 0, 1, 0)]
    assert slowest(3, edges).period_ns == 30
