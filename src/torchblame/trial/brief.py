"""What `try` tells the probe inside a run, and the form of the probe's answers."""

import dataclasses
import json
import os
from typing import Any, NamedTuple

ENVIRONMENT_KEY = "TORCHBLAME_TRIAL"
EVENTS_SUFFIX = ".events"  # one file a process, one JSON object a line

Event = dict[str, Any]


class Window(NamedTuple):
    """From the end of one step of `stage` to the end of a later one, counted from 1."""

    stage: str
    first: int
    last: int

    @property
    def steps(self) -> int:
        return self.last - self.first


class Site(NamedTuple):
    """A call, with its extent as Python's `ast` gives it."""

    file: str
    line: int
    end_line: int | None
    end_column: int | None
    library: str | None  # the installed package that it is in


@dataclasses.dataclass(frozen=True, kw_only=True)
class Brief:
    folder: str = ""
    window: Window | None = None  # None: report every step, until killed
    fix: str | None = None  # to apply
    value: Any = None  # the fix's
    step_at: str | None = None  # as for `torchblame run`
    watch_models: bool = False
    check_data: bool = False

    def encode(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def inherited(cls) -> "Brief | None":
        if not (text := os.environ.get(ENVIRONMENT_KEY)):
            return None
        fields = json.loads(text)
        return cls(**fields | {"window": fields["window"] and Window(*fields["window"])})
