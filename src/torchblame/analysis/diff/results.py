"""What comparing two runs gives."""

from dataclasses import dataclass
from typing import Literal

import polars as pl


@dataclass(frozen=True)
class StepChange:
    """Median steps. `change` and `noise` are fractions of `before_ms`."""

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
    verdict: str
    step: StepChange
    # Whose time lines and modules compare: the GPU's, where it limits both runs.
    measure: Literal["host", "device"]
    phases: pl.DataFrame  # name
    # file, line, function, source (as in BEFORE for a removed line), process, before_file,
    # before_line, before_source
    lines: pl.DataFrame
    modules: pl.DataFrame  # root, path, class
    kernels: pl.DataFrame | None  # name
    memory: pl.DataFrame  # device, before_bytes, after_bytes, delta_bytes
    warnings: pl.DataFrame  # id, message
