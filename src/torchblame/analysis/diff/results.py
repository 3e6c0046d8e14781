"""What comparing two runs gives."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

_LEAST_CHANGE = 0.02


@dataclass(frozen=True)
class Change:
    """A time in both runs. `change` and `noise` are fractions of `before_ms`."""

    before_ms: float
    after_ms: float
    change: float
    # Both are None where there are too few steps to have a spread.
    significant: bool | None
    noise: float | None

    def exceeds(self, limit: float) -> bool:
        return self.change > limit and self.significant is not False


@dataclass(frozen=True, repr=False)
class Diff:
    """The frames are per step, largest change first.

    They have `before_ms`, `after_ms`, `delta_ms` and `significant`. All but `phases` have a
    `status`: "added", "removed", "edited" or null. The side where a row is missing is 0.
    """

    before: str
    after: str
    step: Change  # the median step
    total: Change  # all time after warm-up, per step
    # The line that changed most in the direction of each, in words; None if none stands out.
    step_cause: str | None
    total_cause: str | None
    # Whose time lines and modules compare: the GPU's, where it limits both runs.
    measure: Literal["host", "device"]
    phases: pl.DataFrame  # name
    # file, line, function, source (as in BEFORE for a removed line), process, before_file,
    # before_line, before_source, whole_run (the figures are the budget's, not the recorded steps')
    lines: pl.DataFrame
    modules: pl.DataFrame  # root, path, class
    kernels: pl.DataFrame | None  # name
    memory: pl.DataFrame  # device, before_bytes, after_bytes, delta_bytes
    warnings: pl.DataFrame  # id, message

    @property
    def total_leads(self) -> bool:
        """Whether the run changed in a way that its typical step doesn't show."""
        step, total = self.step, self.total
        moved_ms = 0 if step.significant is False else step.after_ms - step.before_ms
        beyond = (total.after_ms - total.before_ms - moved_ms) / total.before_ms
        return total.significant is not False and abs(beyond) > max(
            abs(total.change) / 2, total.noise or _LEAST_CHANGE
        )

    @property
    def verdict(self) -> str:
        step, total = self.step, self.total
        if self.total_leads:
            typical = "shows no clear change" if step.significant is False else _takes(step)
            cause = _cause(self.total_cause)
            return f"After warm-up the run {_takes(total)}{cause}. The typical step {typical}."
        if step.significant is False:
            return f"No clear change: {step.change:+.1%} is within the noise of ±{step.noise:.1%}."
        return f"The step {_takes(step)}{_cause(self.step_cause)}."


def _takes(change: Change) -> str:
    if not change.change:
        return "takes the same time"
    return f"takes {abs(change.change):.1%} {'more' if change.change > 0 else 'less'} time"


def _cause(line: str | None) -> str:
    return f"; the largest change is {line}" if line else ""
