"""Reads the first run, which reports every step, to choose what the timed runs will time."""

import bisect
import collections
import itertools
import statistics
from collections.abc import Collection, Sequence
from typing import Literal

from torchblame.trial.brief import Event, Site, Window

# What comes round now and then, and must be in the window of a fix that changes its cost.
Cycle = Literal["epoch", "collection"]

_WARMUP_STEPS = 5
_STEPS, _FEWEST_STEPS = 20, 4  # in a window, where they are quick and where they are slow
_COLLECTIONS = 4
MOST_WORKERS = 16
_STAGES = ("train", "decode", "predict", "test", "validate")


class Survey:
    def __init__(self, events: Sequence[Event], ranks: int, cores: int) -> None:
        """`events` are the first rank's. `ranks` share `cores`."""
        self.ranks = max(ranks, 1)
        self.cores = max(cores // self.ranks, 1)  # for each rank
        self._events = events
        stages = {event["stage"] for event in self.all("step")}
        self.stage = next((stage for stage in _STAGES if stage in stages), _STAGES[0])
        self._ends_s: list[float] = []
        self._collections: list[int] = []
        self._found_at = 0  # the steps up to this one were reported at once, so have no times
        starts = collections.defaultdict(list)
        for event in events:
            if event["kind"] == "step" and event["stage"] == self.stage:
                self._ends_s.append(event["ns"] / 1e9)
                if event["late"] and self.steps <= max(self._found_at + 1, _WARMUP_STEPS):
                    self._found_at = self.steps
            elif event["kind"] == "collection":
                self._collections.append(self.steps)
            elif event["kind"] == "epoch":
                starts[str(event["site"]), event["dataset"], event["size"]].append(self.steps)
        self._loaders = len(starts)
        self.epoch_steps = max(map(_period, starts.values()), default=0)

    @property
    def steps(self) -> int:
        return len(self._ends_s)

    @property
    def losses(self) -> list[float]:
        return [loss for event in self.all("step") for loss in event["losses"]]

    @property
    def loop(self) -> Event:
        return next(event for event in self.all("loop") if event["stage"] == self.stage)

    @property
    def settings(self) -> Event:
        return self.all("settings")[-1]

    @property
    def can_be_timed(self) -> bool:
        return self.steps >= max(self._found_at, 2) + _FEWEST_STEPS

    def all(self, kind: str) -> list[Event]:
        return [event for event in self._events if event["kind"] == kind]

    def is_enough(self, cycles: Collection[Cycle], run_s: float, longest_s: float) -> bool:
        if self.steps < max(self._found_at, _WARMUP_STEPS) + _FEWEST_STEPS:
            return False
        elapsed_s = self._ends_s[-1] - self._ends_s[_WARMUP_STEPS - 1]
        if elapsed_s >= max(longest_s, run_s):
            return True
        warmup = self._warmup(self.cores)
        return (
            self.stage not in ("test", "validate")  # training may follow
            and self.steps >= warmup + max(_STEPS, 4 * warmup if "epoch" in cycles else 0)
            and self._ends_s[-1] - self._ends_s[warmup - 1] >= run_s
            and ("epoch" not in cycles or self._has_seen_epochs(warmup))
            and ("collection" not in cycles or self._collections_end(warmup) is not None)
        )

    def window(self, cycle: Cycle | None, run_s: float, workers: int = 0) -> Window:
        """About `run_s` long, after the warm-up. `workers` are those of the fix."""
        first = max(min(self._warmup(workers), self.steps // 3), self._found_at, 2)
        wanted = bisect.bisect_left(self._ends_s, self._ends_s[first - 1] + run_s) + 1 - first
        # Batches that were fetched ahead during the warm-up are a head start.
        wanted = max(wanted, _STEPS, 4 * first if cycle == "epoch" else 0)
        if cycle == "collection" and self._collections:
            end = self._collections_end(first) or self._collections[-1] + 1
            wanted = max(wanted, end - first)
        steps, epoch = min(wanted, self.steps - first), self.epoch_steps
        if epoch and (cycle == "epoch" or first + steps > epoch) and first + epoch <= self.steps:
            # A validation loader first starts its workers after an epoch, with or without a fix.
            if cycle == "epoch" and self._loaders > 1 and first + 2 * epoch <= self.steps:
                first += epoch
            # Whole epochs, wherever they begin, hold an epoch's start in its true proportion.
            steps = epoch * max(min(round(steps / epoch), (self.steps - first) // epoch), 1)
        return Window(self.stage, first, first + steps)

    def epochs_in(self, window: Window) -> int:
        return window.steps // self.epoch_steps if self.epoch_steps else 0

    def _warmup(self, workers: int) -> int:
        """Long enough to use up the two batches that each worker fetches ahead."""
        present = (event["num_workers"] for event in self.all("epoch"))
        return max(
            _WARMUP_STEPS, self._found_at, 2 * max(min(workers, MOST_WORKERS), *present, 0) + 1
        )

    def _has_seen_epochs(self, warmup: int) -> bool:
        if not self._loaders:
            return True
        return 0 < min(self._loaders, 2) * self.epoch_steps <= self.steps - warmup

    def _collections_end(self, first: int) -> int | None:
        later = [step for step in self._collections if first <= step < self.steps]
        return later[_COLLECTIONS - 1] + 1 if len(later) >= _COLLECTIONS else None


def site_in(event: Event, key: str = "site") -> Site | None:
    return Site(*event[key]) if event[key] else None


def _period(starts: list[int]) -> int:
    """The steps between a loader's epochs; 0 if it had only one."""
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts) if later > earlier]
    return statistics.median_high(gaps) if gaps else 0
