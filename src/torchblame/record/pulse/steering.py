"""Asks for an extra window when the run has changed since the last one."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from statistics import median

from torchblame.record.parts import Step

_STEPS_FOR_A_PACE = 8
_PACE_SHIFT = 1.5
_CLIMB_SHARE, _LEAST_CLIMB_BYTES = 0.1, 64 << 20
_LEAST_STEPS_APART = 25


@dataclass
class _Pace:
    """The lengths of one stage's unobserved steps since its last window."""

    first: list[int] = field(default_factory=list)
    latest: deque[int] = field(default_factory=lambda: deque(maxlen=_STEPS_FOR_A_PACE))

    def add(self, steps: Sequence[Step]) -> None:
        wanted = _STEPS_FOR_A_PACE - len(self.first)
        self.first += map(_length, steps[:wanted])
        self.latest += map(_length, steps[wanted:][-_STEPS_FOR_A_PACE:])

    def has_shifted(self) -> bool:
        if len(self.latest) < _STEPS_FOR_A_PACE:
            return False
        slower, faster = sorted([median(self.first), median(self.latest)], reverse=True)
        return slower > faster * _PACE_SHIFT


class Steering:
    def __init__(self, request_window: Callable[[], bool]) -> None:
        self._request_window = request_window
        self._paces: dict[str, _Pace] = defaultdict(_Pace)
        self._steps = 0
        self._quiet_until_step = _STEPS_FOR_A_PACE  # memory always climbs in the first steps
        self._resident_bytes: int | None = None  # at the last request

    def add(self, steps: Sequence[Step], resident_bytes: int | None) -> None:
        for (stage, observed), alike in groupby(steps, attrgetter("stage", "observed")):
            if observed:
                self._paces.pop(stage, None)
            else:
                self._paces[stage].add(list(alike))
        self._steps += len(steps)
        if not steps or self._steps < self._quiet_until_step:
            return
        if self._has_climbed(resident_bytes) or self._paces[steps[-1].stage].has_shifted():
            self._request_window()
            self._quiet_until_step = self._steps + _LEAST_STEPS_APART

    def _has_climbed(self, size: int | None) -> bool:
        before = self._resident_bytes = self._resident_bytes or size
        if size and before and size - before > max(before * _CLIMB_SHARE, _LEAST_CLIMB_BYTES):
            self._resident_bytes = size
            return True
        return False


def _length(step: Step) -> int:
    return step.end_ns - step.start_ns
