"""Notes the steps in which the garbage collector freed anything.

It reads the collector's counts after each step. A callback written in Python could swallow a Ctrl-C.
"""

import gc

from torchblame.record.device.devices import gpus_in_use
from torchblame.record.parts import PartContext
from torchblame.store.schema import NONE

_MOST_STEPS, _MOST_WINDOWS = 5_000, 4


class CollectorWatch:
    def __init__(self, context: PartContext, start_ns: int) -> None:
        self._context = context
        self._rows = context.rows["collections"]
        self._rows.append((start_ns, NONE))
        self._collected, self._young = _collected(), gc.get_count()[0]
        self._steps_left, self._end_ns = _MOST_STEPS, start_ns
        # Where frees are seen only in windows, some windows must have a collection.
        sees_frees = context.meta.ledger == "whole" and not gpus_in_use()
        self._windows_left = 0 if sees_frees else _MOST_WINDOWS
        self._has_asked = False

    def step_ended(self, end_ns: int) -> None:
        if not self._steps_left:
            return
        self._end_ns = end_ns
        before, self._collected = self._collected, _collected()
        if self._collected != before:
            changed = [age for age, count in enumerate(self._collected) if count != before[age]]
            self._rows.append((end_ns, changed[-1]))
        if self._windows_left:
            self._steer()
        if self._steps_left == 1:
            self.stop()
        else:
            self._steps_left -= 1

    def stop(self) -> None:
        if self._steps_left:
            self._steps_left = 0
            self._rows.append((self._end_ns, NONE))

    def _steer(self) -> None:
        before, self._young = self._young, gc.get_count()[0]
        is_due = 0 < gc.get_threshold()[0] <= self._young + 2 * (self._young - before)
        if is_due and not self._has_asked and gc.isenabled():
            self._windows_left -= 1
            self._context.request_window()
        self._has_asked = is_due


def _collected() -> list[int]:
    return [generation["collected"] for generation in gc.get_stats()]
