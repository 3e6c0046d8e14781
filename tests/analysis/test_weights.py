"""Recorded steps count by the steps that they stand for."""

import polars as pl
import pytest

from torchblame.analysis.weights import step_weights


def weights(lengths, recorded, slowed=1):
    flags = [step in recorded for step in range(len(lengths))]
    ms = [length * (slowed if flag else 1) for length, flag in zip(lengths, flags, strict=True)]
    steps = pl.DataFrame({"ms": ms, "recorded": flags, "observed": flags})
    steps = steps.with_columns(warmup=False)
    return step_weights(steps, pl.col("ms")).filter(steps["recorded"]).to_list()


@pytest.mark.parametrize("slowed", [1, 4])
def test_steps_that_are_alike_count_exactly_once(slowed):
    assert weights([10 + step % 3 for step in range(250)], {2, 3, 4, 100, 101}, slowed) == [1] * 5


def test_when_all_are_recorded_each_stands_for_itself():
    assert weights([1, 50, 2, 900], range(4)) == [1] * 4


@pytest.mark.parametrize("slowed", [1, 4])
def test_a_later_pace_counts_by_its_steps(slowed):
    found = weights([2] * 20 + [10] * 80, {2, 3, 4, 5, 30}, slowed)
    assert found == pytest.approx([0.25] * 4 + [4])


def test_a_recorded_spike_counts_as_often_as_spikes_come():
    found = weights([500 if step % 40 == 3 else 1 for step in range(400)], {2, 3, 4, 5})
    assert found == pytest.approx([1.3, 0.1, 1.3, 1.3])


@pytest.mark.parametrize("slowed", [1, 4])
def test_rare_late_windows_stand_for_a_slower_second_half(slowed):
    lengths = [10] * 1200 + [13] * 1200
    recorded = [start + step for start in (2, 66, 130, 350, 790, 1610) for step in range(3)]
    found = weights(lengths, set(recorded), slowed)
    mean = sum(lengths[step] * weight for step, weight in zip(recorded, found, strict=True)) / 18
    assert mean == pytest.approx(11.5, abs=0.01)
    assert weights([10] * 2400, set(recorded), slowed) == [1] * 18
