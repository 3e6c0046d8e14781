"""What `try` has found."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from torchblame.trial.changes import Written
from torchblame.trial.evidence import CONFIDENCE, Losses, Verdict

SCHEMA = 1
Status = Literal[
    "measured", "already", "not-applicable", "changes-data", "breaks-training", "crashed", "hung"
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """Each field is a key of the JSON. Times are per step."""

    fix: str
    status: Status
    setting: str | None = None
    verdict: Verdict = "unclear"
    change: float | None = None
    interval: tuple[float, float] | None = None
    losses: Losses | None = None
    before_ms: float | None = None
    after_ms: float | None = None
    pairs: int = 0
    stage: str | None = None  # of the steps
    steps: int | None = None  # timed in each run,
    epochs: int | None = None  # which make this many whole epochs
    note: str | None = None
    changes: Sequence[Written] = ()  # only of a fix that is faster


@dataclasses.dataclass(frozen=True)
class Trials:
    trials: Sequence[Trial]
    untried: Sequence[str] = ()  # suggested, but they change numerics
    findings: Sequence[str] | None = None  # their ids, where they chose the fixes

    def as_json(self, patch: str | None) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "confidence": CONFIDENCE,
            "trials": [vars(t) | {"changes": [*map(_change_json, t.changes)]} for t in self.trials],
            "findings": self.findings,
            "untried": self.untried,
            "patch": patch,
        }


def _change_json(change: Written) -> dict[str, Any]:
    return {
        "text": change.text,
        "file": change.site and change.site.file,
        "line": change.site and change.site.line,
        "in_patch": bool(change.edits),
    }
