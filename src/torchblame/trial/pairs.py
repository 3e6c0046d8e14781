"""One fix's trial: pairs of runs, with and without it, until they decide."""

import dataclasses
import functools
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from torchblame.trial.brief import Brief, Window
from torchblame.trial.evidence import Losses, compare_losses, estimate
from torchblame.trial.fixes import FIXES, Proposal
from torchblame.trial.results import Trial
from torchblame.trial.runs import Program, Run
from torchblame.trial.same_data import data_change
from torchblame.trial.survey import Survey

# Of a loss: what rounding in another order comes to, and what fewer bits do.
_ROUNDING, _LOWER_PRECISION = 1e-3, 2e-2


class Timing(NamedTuple):
    ms: float  # a step
    losses: list[float]


class _Over(Exception):
    """The trial can't go on, and this is its result."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class _OutOfTime(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Pairs:
    program: Program
    survey: Survey
    fix: str
    proposal: Proposal
    window: Window
    time_limit_s: float
    hang_after_s: float
    progress: Callable[[Trial], None]  # after each pair

    def decide(self) -> Trial:
        deadline = time.monotonic() + self.time_limit_s
        try:
            doubt = self._check_data() if FIXES[self.fix].moves_loading else None
            return self._measure(deadline, doubt)
        except _Over as over:
            return over.trial

    def _measure(self, deadline: float, doubt: str | None) -> Trial:
        pairs: list[tuple[Timing, Timing]] = []
        while True:
            started = time.monotonic()
            try:
                # In random order, so that a machine that warms up or slows down favours neither.
                order = random.sample([False, True], 2)
                timed = {
                    fixed: self._time(fixed, deadline if pairs else math.inf) for fixed in order
                }
            except _OutOfTime:
                break
            pairs.append((timed[False], timed[True]))
            self.progress(trial := self._judge(pairs, doubt))
            if trial.verdict != "unclear":
                return trial
            if 2 * time.monotonic() - started > deadline:
                break
        trial = self._judge(pairs, doubt)
        note = f"The time limit came first; raise --time-limit. {trial.note or ''}"
        return dataclasses.replace(trial, note=note.strip())

    def _judge(self, pairs: list[tuple[Timing, Timing]], doubt: str | None) -> Trial:
        before, after = pairs[0]
        losses = self._compare(before.losses, after.losses)
        if _all_finite(before.losses) and not _all_finite(after.losses):
            note = "With it, the loss is no longer a finite number."
            raise _Over(self._trial(status="breaks-training", losses=losses, note=note))
        found = estimate([(before.ms, after.ms) for before, after in pairs])
        notes = [doubt]
        if losses in ("close", "different"):
            repeated = [self._compare(before.losses, other.losses) for other, _ in pairs[1:]]
            if any(result != "identical" for result in repeated):
                notes.append("Two runs without it don't give the same losses either.")
            elif FIXES[self.fix].moves_loading and not doubt:
                notes.append("The data passed its check: only its order or random draws differ.")
        return self._trial(
            status="measured",
            verdict=found.verdict,
            change=found.change,
            interval=found.interval,
            losses=losses,
            before_ms=statistics.geometric_mean(before.ms for before, _ in pairs),
            after_ms=statistics.geometric_mean(after.ms for _, after in pairs),
            pairs=len(pairs),
            stage=self.window.stage,
            steps=self.window.steps,
            epochs=self.survey.epochs_in(self.window),
            note=" ".join(filter(None, notes)) or None,
        )

    def _check_data(self) -> str | None:
        """The survey was checked too. Returns a doubt, if the check could not be made."""
        batches, fixed = self.survey.all("batch"), self._run(True, check_data=True)
        if not (change := data_change(batches, fixed.all("batch"))):
            return None
        # A dataset with an unseeded generator differs from itself. Repeats are no such chance.
        if data_change(batches, self._run(False, check_data=True).all("batch")):
            if not any(batch["stream"] for batch in batches):
                return "Its batches differ from run to run, so they could not be compared."
            change = "its IterableDataset differs from run to run, so workers may be repeating it"
        losses = compare_losses(self.survey.losses, fixed.all("timed")[0]["losses"], tolerance=0)
        note = f"Not timed: {change}."
        raise _Over(self._trial(status="changes-data", losses=losses, note=note))

    def _time(self, fixed: bool, deadline: float) -> Timing:
        timed = self._run(fixed, deadline).all("timed")[0]
        return Timing(timed["ns"] / 1e6 / self.window.steps, timed["losses"])

    def _run(self, fixed: bool, deadline: float = math.inf, check_data: bool = False) -> Run:
        brief = Brief(
            window=self.window,
            fix=self.fix if fixed else None,
            value=self.proposal.value,
            watch_models=FIXES[self.fix].wraps_models,
            check_data=check_data,
        )
        rank = self.survey.loop["rank"]
        run = self.program.run(brief, lambda r: r.has_timed(rank), self.hang_after_s, deadline)
        arm = "With it" if fixed else "Without it"
        if run.ending == "out-of-time":
            raise _OutOfTime
        if run.ending == "hung":
            raise _Over(self._trial(status="hung", note=f"{arm}: {run.last_words}."))
        if run.ending == "exited":
            note = f"{arm}, the program ended before step {self.window.last:,}, unlike at first."
            changed = fixed and FIXES[self.fix].moves_loading
            raise _Over(self._trial(status="changes-data" if changed else "crashed", note=note))
        if run.ending == "crashed":
            raise _Over(self._trial(status="crashed", note=f"{arm}: {run.last_words}"))
        if fixed and not run.in_any_process("applied"):
            note = "The program never reached what it changes."
            raise _Over(self._trial(status="not-applicable", note=note))
        return run

    def _compare(self, before: list[float], after: list[float]) -> Losses | None:
        lower = FIXES[self.fix].changes_numerics
        return compare_losses(before, after, _LOWER_PRECISION if lower else _ROUNDING)

    @property
    def _trial(self) -> Callable[..., Trial]:
        return functools.partial(Trial, fix=self.fix, setting=self.proposal.setting)


def _all_finite(losses: list[float]) -> bool:
    return all(map(math.isfinite, losses))
