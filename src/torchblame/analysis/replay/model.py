"""A run's steps, replayed as they were or with some of their work scaled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags
from torchblame.analysis.replay.changes import Change
from torchblame.analysis.replay.cycles import Cycle
from torchblame.analysis.replay.graph import Lane
from torchblame.analysis.replay.joining import Floats, JoinedStep

# What recording adds is taken from each operator's call first, and then from their work.
_MOST_OF_A_CALL, _MOST_OF_THE_WORK = 0.5, 0.25


@dataclass(frozen=True)
class Recording:
    """What is known of the recorder's own cost."""

    call_ns: tuple[int, int]  # the least and the most that it adds to an operator
    added_ns: float  # to a usual step, as the unrecorded ones tell; else 0


@dataclass(frozen=True)
class Outcome:
    """One replay of each of `Replay.steps`."""

    cycles: list[Cycle]
    factors: list[Floats]
    without_workers: list[Cycle]


class Replay:
    """`activities` has a row for each stack's `share` of an `activity`: see `changes`."""

    def __init__(
        self,
        steps: list[JoinedStep],
        activities: pl.DataFrame,
        recording: Recording,
        is_blind: bool,
    ) -> None:
        self.steps, self.activities = steps, activities
        self.is_blind = is_blind  # a device did the work, and its kernels were not captured
        self._recording = recording
        self._activity = ints(activities, "activity")
        self._share = activities["share"].to_numpy()
        self._lane, self._rank = activities["lane"].to_numpy(), ints(activities, "rank")
        self.ranks: list[int] = np.unique(self._rank).tolist()
        self._size = int(self._activity.max(initial=-1)) + 1
        self._is_sync = np.zeros(self._size, bool)
        self._is_sync[self._activity[self._lane == "sync"]] = True
        weights = np.array([step.weight for step in steps])
        self._weights = weights / max(weights @ [step.share for step in steps], 1e-300)

    @property
    def measured_ms(self) -> float:
        """The mean of the steps that are replayed."""
        return self._mean_ms([step.measured_ns for step in self.steps])

    @property
    def step_weights(self) -> dict[int, float]:
        """By the number of each step that is replayed. They add up to 1."""
        return {step.step: float(w) for step, w in zip(self.steps, self._weights, strict=True)}

    @cached_property
    def as_recorded(self) -> Outcome:
        return self._replay(np.ones(self._size))

    @cached_property
    def unchanged(self) -> Outcome:
        """Without what recording added."""
        factors = self._without_recorder()
        return self.as_recorded if (factors == 1).all() else self._replay(factors)

    def changed(self, changes: Sequence[Change]) -> Outcome:
        """Where changes overlap, their factors multiply."""
        chosen = [self._rows(change) for change in changes]
        before, cycles, scales = self.unchanged, [], []
        for step, cycle, base in zip(
            self.steps, before.without_workers, before.factors, strict=True
        ):
            factors = np.ones(len(self._share))
            for change, rows in zip(changes, chosen, strict=True):
                for in_lane in rows:
                    factors[in_lane] *= self._factor(change, in_lane, step, base)
            # Shares add up to 1 only nearly, and what is unchanged must stay exactly so.
            own = base * (1 + np.bincount(self._activity, self._share * (factors - 1))).clip(0)
            # Shortening what is not on the critical path leaves it as it is.
            if (own > base).any() or (own != base)[step.activities_on(cycle)].any():
                cycle = self._slowest_cycle(step, own)
            cycles.append(cycle)
            scales.append(own)
        return self._with_workers(cycles, scales)

    def step_ms(self, outcome: Outcome) -> float:
        return self._mean_ms([cycle.period_ns for cycle in outcome.cycles])

    def work_ms(self, work: pl.Expr) -> float:
        """How much of it there is in a step, in all lanes together and as a mean over ranks."""
        rows = self._chosen(work)
        each = [
            self._ns(rows, step, base)
            for step, base in zip(self.steps, self.unchanged.factors, strict=True)
        ]
        return self._mean_ms(each) / max(len(self.ranks), 1)

    def saving_ms(self, changes: Sequence[Change], *, in_bursts: bool = False) -> float:
        """In the median step, which a busy machine disturbs least.

        What comes `in_bursts` is in few steps, so it takes the mean; no step then counts for more
        than the second best, since one alone may be chance.
        """
        if not self.steps or not changes:
            return 0.0
        pairs = zip(self.unchanged.cycles, self.changed(changes).cycles, strict=True)
        saved = np.array([before.period_ns - after.period_ns for before, after in pairs])
        if any(step.share < 1 for step in self.steps):
            return self._mean_ms(saved)
        if in_bursts:
            return self._mean_ms(saved.clip(max=np.sort(saved)[-2:].min()))
        order = np.argsort(saved)
        return float(saved[order][np.searchsorted(self._weights[order].cumsum(), 0.5 - 1e-9)]) / 1e6

    def critical(self, outcome: Outcome) -> pl.DataFrame:
        """Those of `with_critical` that are on the critical path."""
        return self.with_critical(outcome).filter(pl.col("critical_ms") > 0)

    def with_critical(self, outcome: Outcome) -> pl.DataFrame:
        """The work among `activities`, with its `critical_ms` in a step."""
        sums = np.zeros(self._size)
        for step, weight, cycle, factors in zip(
            self.steps, self._weights, outcome.cycles, outcome.factors, strict=True
        ):
            sums += weight * step.on_cycle(cycle, factors)
        rows = self.activities.with_columns(critical_ms=sums[self._activity] * self._share / 1e6)
        return rows.filter(pl.col("lane") != "sync")

    def path(self, step: int) -> pl.DataFrame | None:
        """Where the critical path runs in a recorded step; None if that step is not replayed.

        process (`ProcessMeta.id`), lane, track (the thread or the stream; NONE for a collective on
        the host), and start_ns and end_ns on that process's clock. Where a process's workers limit
        the step, there is one row, whose lane is worker and which lasts all of the step.
        """
        pairs = zip(self.steps, self.as_recorded.cycles, strict=True)
        parts = [joined.path(cycle) for joined, cycle in pairs if joined.step == step]
        if not parts:
            return None
        keys, start, end = ["process", "lane", "track"], pl.col("start_ns"), pl.col("end_ns")
        rows = pl.concat(parts).sort(*keys, "start_ns")
        stretch = (start > end.shift().over(keys)).fill_null(True).cum_sum().alias("stretch")
        rows = rows.group_by(*keys, stretch, maintain_order=True).agg(start.min(), end.max())
        return rows.drop("stretch").with_columns(pl.col("lane").replace_strict(Lane.names()))

    def _replay(self, factors: Floats) -> Outcome:
        cycles = [self._slowest_cycle(step, factors) for step in self.steps]
        return self._with_workers(cycles, [factors] * len(cycles))

    def _with_workers(self, cycles: list[Cycle], factors: list[Floats]) -> Outcome:
        """Their queue evens out long and short steps, so they limit all of the steps or none."""
        fed = [step.slowest_workers(own) for step, own in zip(self.steps, factors, strict=True)]
        slower = max(cycles, fed, key=lambda some: self._mean_ms([one.period_ns for one in some]))
        return Outcome(slower, factors, cycles)

    def _slowest_cycle(self, step: JoinedStep, factors: Floats) -> Cycle:
        return step.replay(factors, removed=self._is_sync & (factors < 1e-9))

    def _chosen(self, work: pl.Expr) -> Flags:
        return self.activities.with_columns(chosen=work.fill_null(False))["chosen"].to_numpy()

    def _rows(self, change: Change) -> list[Flags]:
        """Those of `activities` that it changes, lane by lane."""
        rows = self._chosen(change.work)
        if change.rank is not None:
            rows = rows & (self._rank == change.rank)
        if change.less_ms is None:
            return [rows]
        return [rows & (self._lane == lane) for lane in set(self._lane[rows])]

    def _ns(self, rows: Flags, step: JoinedStep, base: Floats) -> float:
        each = np.bincount(step.activity, step.ns, self._size) * base
        return float(each[self._activity[rows]] @ self._share[rows])

    def _factor(self, change: Change, rows: Flags, step: JoinedStep, base: Floats) -> float:
        if change.less_ms is None:
            return change.factor
        ranks = len(self.ranks) if change.rank is None else 1
        less_ns = max(change.less_ms, 0) * 1e6 * step.share * ranks
        return max(1 - less_ns / max(self._ns(rows, step, base), 1), 0.0)

    def _mean_ms(self, nanoseconds: Sequence[float] | Floats) -> float:
        return float(self._weights @ np.asarray(nanoseconds)) / 1e6

    def _without_recorder(self) -> Floats:
        ns, calls = np.zeros((2, self._size))
        for step, weight in zip(self.steps, self._weights, strict=True):
            ns += weight * np.bincount(step.activity, step.ns, self._size)
            calls += weight * np.bincount(step.activity, step.calls, self._size)
        if not calls.any():
            return np.ones(self._size)
        added_ns = self._recording.added_ns * len(self.ranks)
        call_ns = np.clip(added_ns / calls.sum(), *self._recording.call_ns)
        left = np.maximum(ns - call_ns * calls, ns * (1 - _MOST_OF_A_CALL))
        unexplained_ns = max(added_ns - (ns - left).sum(), 0)
        left[calls > 0] *= 1 - min(
            unexplained_ns / max(left[calls > 0].sum(), 1), _MOST_OF_THE_WORK
        )
        factors: Floats = np.divide(left, ns, out=np.ones(self._size), where=ns > 0)
        return factors
