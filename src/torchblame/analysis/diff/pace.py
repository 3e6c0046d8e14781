"""The change in the typical step and in all time after warm-up, and how much of it may be noise.

The figures are the wall's. Noise is worked out as the logarithm of a ratio, so its sources add.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from torchblame.analysis.breakdowns.steps import AFTER_WARM_UP
from torchblame.analysis.diff.conditions import machine_may_explain
from torchblame.analysis.diff.machine import (
    Slowed,
    Steps,
    quickest_probe,
    share_on_a_core,
    slowed_median,
    slowed_sum,
    unseen_spell,
)
from torchblame.analysis.diff.noise import (
    FEWEST_STEPS,
    STEP_BAR,
    Times,
    error_from_neighbours,
    standard_error,
    stretches,
)
from torchblame.analysis.diff.results import Change
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.contention import steps_on_the_machine

_LEAST_NOISE = math.log(1.02)
_MOST_WHEN_QUIET = math.log(2)
_MOST_WHEN_BUSY = math.log(4)
_DISTURBANCE = 0.25  # of the share that rivals took: what they may have cost beyond it, unseen
_BETWEEN_PROCESSES = 0.03  # of the time on a core: where a process's memory lands moves it so much
_LEAST_STALL_MS = 20.0
_LONGEST_STALL_MS = 100.0  # of a step's excess, the most that is put down to chance
_UNDISTURBED = {"queued_ms": 0.0, "period_queued_ms": 0.0, "running_ms": 0.0, "probe_ms": math.nan}


class Pace(NamedTuple):
    step: Change
    total: Change
    # The fraction by which the machine alone may have made AFTER's step longer, or shorter.
    load: float


def compare_pace(before: Run, after: Run) -> Pace:
    tables = [_step_table(run) for run in (before, after)]
    if not machine_may_explain(before, after):
        tables = [table.with_columns(**_UNDISTURBED) for table in tables]
    old, new = (_steps(table, "total_ms", "queued_ms") for table in _alike(tables))
    old_all, new_all = (_steps(_steady(t), "period_ms", "period_queued_ms") for t in tables)
    medians = float(np.median(old.wall)), float(np.median(new.wall))
    means = float(old_all.wall.mean()), float(new_all.wall.mean())
    count = min(len(old.wall), len(new.wall))
    if count < FEWEST_STEPS:
        step, total = (Change(a, b, b / a - 1, None, None) for a, b in (medians, means))
        return Pace(step, total, 0.0)

    # Stretch against stretch, so that what both runs do at the same point is no noise.
    ratios = np.log(stretches(new.own, count) / stretches(old.own, count))
    in_step = STEP_BAR * error_from_neighbours(ratios)
    # What moves the steps moves other work on the core too, but not sleep or I/O.
    on_a_core = max(share_on_a_core(old_all), share_on_a_core(new_all))
    like_steps = max(on_a_core, min(medians[0] / means[0], 1))
    quickest = quickest_probe(old_all, new_all)
    # A slow spell in a lesser part of a run moves only the total.
    in_part = min(STEP_BAR * standard_error(ratios, trimmed=False), unseen_spell(quickest) / 2)
    in_stretches = max(in_step * like_steps, in_part * on_a_core)
    in_total = math.hypot(in_stretches, STEP_BAR * _stalls(old_all.own, new_all.own))
    in_total += abs(_recording_share(after) - _recording_share(before))

    apart = slowed_median(new, quickest) - slowed_median(old, quickest)
    load = max(apart, 0) if medians[1] >= medians[0] else min(apart, 0)
    slowed = slowed_sum(old_all, quickest), slowed_sum(new_all, quickest)
    load_all = max(abs(_load(means, *slowed)), abs(load) * like_steps)
    disturbed = _DISTURBANCE * -math.expm1(-max(side.most for side in slowed))
    disturbed += _BETWEEN_PROCESSES * on_a_core
    return Pace(
        _change(*medians, in_step, abs(load) + disturbed),
        _change(*means, in_total, load_all + disturbed),
        math.expm1(load),
    )


def _change(before_ms: float, after_ms: float, by_chance: float, by_machine: float) -> Change:
    change = after_ms / before_ms - 1
    reach = min(max(by_chance, _LEAST_NOISE), _MOST_WHEN_QUIET) + by_machine
    noise = abs(math.expm1(math.copysign(min(reach, _MOST_WHEN_BUSY), change)))
    return Change(before_ms, after_ms, change, round(abs(change) - noise, 9) > 0, noise)


def _load(times: tuple[float, float], old: Slowed, new: Slowed) -> float:
    """How far the machine may have moved the time in the direction that it went."""
    return max(new.most - old.least, 0) if times[1] >= times[0] else min(new.least - old.most, 0)


def _stalls(old: Times, new: Times) -> float:
    """The standard error of the ratio of the sums, were each slow step so by chance."""
    excesses = [times - np.median(times) for times in (old, new)]
    if len(old) == len(new) and (both := np.minimum(*excesses) > _LEAST_STALL_MS).sum() > 2:
        # Steps that are slow in both runs are so by design. Only how they vary is chance.
        ratio = excesses[1][both].sum() / excesses[0][both].sum()
        excesses[1][both] -= ratio * excesses[0][both]
        excesses[0][both] = 0
    errors = (np.linalg.norm(np.abs(excess).clip(max=_LONGEST_STALL_MS)) for excess in excesses)
    return math.hypot(
        *(error / times.sum() for error, times in zip(errors, (old, new), strict=True))
    )


def _recording_share(run: Run) -> float:
    """Of the steady steps' time, what recording added. A longer run has less of it."""
    overhead, ms = max(run.summary.overhead or 0, 0), pl.col("total_ms")
    steady = run.steps.filter(~pl.col("warmup"))
    observed = steady.select((ms.filter("observed").sum() / ms.sum()).fill_nan(0)).item()
    return float(observed) * overhead / (1 + overhead)


def _step_table(run: Run) -> pl.DataFrame:
    """The mean over ranks. A job that was started several times has its starts in a row.

    A step's period also has the time since the step before: evaluation, saving, rollouts.
    """
    ms = pl.col("total_ms")
    # On a GPU a step may start on the host long before the last is done, and then nothing is lost.
    idle_so_far = (pl.col("start_ms") - (ms.cum_sum() - ms)).cum_max()
    period = ms + idle_so_far.diff().over("rank", "start").fill_null(0)
    queued = (pl.col("queued_ms") + pl.col("queued_before_ms")).clip(0, 0.99 * period)
    steps = run.once(steps_on_the_machine).with_columns(period_ms=period, period_queued_ms=queued)
    steps = steps.filter(ms > 0)
    if steps.is_empty():  # a trace that marks no steps counts as one
        times = dict.fromkeys(["total_ms", "period_ms"], run.summary.recorded_ms)
        return pl.DataFrame({"warmup": False, "observed": True, **times, **_UNDISTURBED})
    means = pl.col("total_ms", "period_ms", *_UNDISTURBED).mean()
    steps = steps.group_by("start", "step").agg(means, pl.col("warmup", "observed").any())
    # Another stage may follow the last step, as a final evaluation does.
    period, is_last = pl.col("period_ms"), pl.int_range(pl.len()) == pl.len() - 1
    rest = (run.budget.steady_ms if run.budget else 0) - period.filter(AFTER_WARM_UP).sum()
    return steps.sort("start", "step").with_columns(period + rest.clip(0) * is_last)


def _steady(steps: pl.DataFrame) -> pl.DataFrame:
    return steps if steps["warmup"].all() else steps.filter(AFTER_WARM_UP)


def _alike(tables: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """Recording slows a step, so both sides use unrecorded steps, or both recorded ones."""
    kinds = [
        [steps.filter(~pl.col("warmup"), observed=observed) for steps in tables]
        for observed in (False, True)
    ]
    best = max(kinds, key=lambda sides: min(map(len, sides)))
    return best if min(map(len, best)) else [_steady(steps) for steps in tables]


def _steps(table: pl.DataFrame, wall: str, queued: str) -> Steps:
    own = table[wall] - table[queued]
    columns = table[wall], own, table["running_ms"].fill_null(own), table["probe_ms"]
    return Steps(*(column.to_numpy() for column in columns))
