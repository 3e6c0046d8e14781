"""Which steps are recorded."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable
from enum import Enum


class Action(Enum):
    """Named as in `torch.profiler.ProfilerAction`, so that torch's schedules fit too."""

    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


Plan = Callable[[int], Enum]

WARMUP_STEPS = 2
FIRST_WINDOW_STEPS = 5
LATER_WINDOW_STEPS = 3
PERIOD = 100
_GOLDEN_FRACTION = 618_033_989  # in billionths


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """After `skip_first` steps: `wait`, `warmup` and `active` steps, `repeat` times (0: for ever).

    The meanings are those of `torch.profiler.schedule`.
    """

    wait: int = 0
    warmup: int = 0
    active: int
    repeat: int = 0
    skip_first: int = 0
    skip_first_wait: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1 if name == "active" else 0
            if not isinstance(value, int):
                raise TypeError(f"{name} must be a whole number, not {value!r}")
            if value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")

    def __call__(self, step: int) -> Action:
        if next_observed(self, step) > step:
            return Action.NONE
        into_window = _cycle_and_place(self, step)[1] - self.wait
        if into_window < self.warmup:
            return Action.WARMUP
        is_last = into_window == self.warmup + self.active - 1
        return Action.RECORD_AND_SAVE if is_last else Action.RECORD

    def __str__(self) -> str:
        return ",".join(f"{name}={int(value)}" for name, value in vars(self).items())


def next_observed(schedule: Schedule, step: int) -> int:
    """The first step from `step` on that it warms up or records."""
    step = max(step, schedule.skip_first)
    cycle, place = _cycle_and_place(schedule, step)
    return sys.maxsize if 0 < schedule.repeat <= cycle else step + max(schedule.wait - place, 0)


def _cycle_and_place(schedule: Schedule, step: int) -> tuple[int, int]:
    skipped_wait = schedule.wait if schedule.skip_first_wait else 0
    length = schedule.wait + schedule.warmup + schedule.active
    return divmod(step - schedule.skip_first + skipped_wait, length)


def parse_schedule(text: str) -> Schedule:
    names = [field.name for field in dataclasses.fields(Schedule)]
    values = {}
    for part in text.split(","):
        name, _, number = (word.strip() for word in part.partition("="))
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}")
        try:
            values[name] = int(number)
        except ValueError:
            raise ValueError(f"{name} must be a whole number, not {number!r}") from None
    if "active" not in values:
        raise ValueError("active is missing")
    return Schedule(**values)


def describe_schedule(schedule: object) -> str:
    """What a program has given, as `ProcessMeta.schedule` has it."""
    if schedule is None or schedule == "all":
        return "all" if schedule else "default"
    if isinstance(schedule, Schedule):
        return str(schedule)
    with contextlib.suppress(TypeError):
        action = schedule(0) if callable(schedule) else None
        if isinstance(action, Enum) and action.name in Action.__members__:
            return "custom"
    raise (ValueError if isinstance(schedule, str) else TypeError)(
        'schedule must be "all", torchblame.schedule(…) or torch.profiler.schedule(…), '
        f"not {schedule!r}"
    )


def schedule_from_torch(plan: object) -> Schedule | None:
    """The equal of `torch.profiler.schedule`'s closure, which cannot be pickled."""
    if not inspect.isfunction(plan) or plan.__module__ != "torch.profiler.profiler":
        return None
    values = inspect.getclosurevars(plan).nonlocals
    known = {field.name for field in dataclasses.fields(Schedule)}
    return Schedule(**values) if {"active"} <= values.keys() <= known else None


def period_of(step: int) -> int:
    """Past the default schedule's first window, each hundred steps have a place for another."""
    return max(step - WARMUP_STEPS - FIRST_WINDOW_STEPS, 0) // PERIOD


def later_window(step: int) -> range:
    """The next such place, at or after `step`. `Spacing` says whether it is used.

    The place moves by the golden ratio, so work with any period is met sooner or later.
    """
    first, block = WARMUP_STEPS + FIRST_WINDOW_STEPS, period_of(step)
    share = (block + 1) * _GOLDEN_FRACTION % 10**9
    start = first + block * PERIOD + share * (PERIOD - LATER_WINDOW_STEPS) // 10**9
    if step >= start + LATER_WINDOW_STEPS:
        return later_window(first + (block + 1) * PERIOD)
    return range(start, start + LATER_WINDOW_STEPS)
