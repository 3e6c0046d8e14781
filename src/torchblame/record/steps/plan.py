"""Decides what to do with each step: the schedule, captures on request, and the size limit."""

from torchblame.record.steps.schedule import (
    FIRST_WINDOW_STEPS,
    LATER_WINDOW_STEPS,
    WARMUP_STEPS,
    Action,
    Plan,
    Schedule,
    later_window,
    next_observed,
    parse_schedule,
)
from torchblame.record.steps.spacing import Spacing

# A program that never stops recompiling is recorded as it is from here on.
_LAST_COMPILING_WARMUP = 30


class StepPlan:
    """For one stage."""

    def __init__(self, schedule: str, custom: Plan | None) -> None:
        self.step = 0
        self._schedule = schedule
        self._custom = custom
        if custom is None and schedule not in ("default", "all"):
            self._custom = parse_schedule(schedule)
        self._warmup_steps = WARMUP_STEPS
        self._first_window_left = FIRST_WINDOW_STEPS
        self._capture = range(0)  # the steps that were asked for, beside the schedule's
        self._thin_window: range | None = None
        self._reached = self._passed_over = range(0)  # the latest of the default's later windows
        self.spacing = Spacing()
        self.windows_done = 0
        self.idle_until = 0  # nothing need be decided before this step
        self.plan_step()

    @property
    def in_first_window(self) -> bool:
        """Or before it. Where every step is recorded, it is as long as the default one."""
        return not self.windows_done and (self._schedule != "all" or self._first_window_left > 0)

    def capture(self, steps: range) -> None:
        self._capture = steps
        self.plan_step()

    def add_window(self, steps: int) -> None:
        """Record from the open step on, unless that would displace the first or a captured one."""
        self.spacing.note_change(self.step)
        if not self._first_window_left and self._capture.stop <= self.step:
            self.capture(range(self.step, self.step + steps))

    def expect_long_steps(self) -> None:
        """As of a whole evaluation: by default, one to warm up and one recorded are enough."""
        if not self.step:
            self._warmup_steps = self._first_window_left = 1

    def thin(self) -> None:
        """From here on, one short window each time the step count doubles."""
        if self._thin_window is None:
            self._thin_window = self._window_after(self.step)
            self.idle_until = 0

    def advance(self, compiled: bool) -> tuple[Action, bool]:
        """Returns what the step that has ended turned out to be, and whether it was a warm-up."""
        action = self.action
        warmup = self.step < self._warmup_steps
        if not self.idle:
            default = self._schedule == "default" and self._first_window_left > 0
            if compiled and self.step <= _LAST_COMPILING_WARMUP:
                warmup = True
                if default:
                    action = Action.WARMUP
            if default and action is not Action.WARMUP:
                self._first_window_left -= 1
            if self._schedule == "all" and not warmup and self._first_window_left:
                self._first_window_left -= 1
            self.windows_done += action is Action.RECORD_AND_SAVE
        self.step += 1
        if self.step >= self.idle_until:
            self.plan_step()
        return action, warmup

    def plan_step(self) -> None:
        self.idle_until = 0
        self.action = self._decide()
        self.idle = self.action is Action.NONE

    def _decide(self) -> Action:
        step = self.step
        if step in self._capture:
            return self._within(self._capture)
        if self._thin_window is not None:
            if step >= self._thin_window.stop:
                self._thin_window = self._window_after(step)
            return self._toward(self._thin_window)
        if self._custom:
            is_past = step >= max(self._capture.start, self._warmup_steps)
            if is_past and type(self._custom) is Schedule:
                self.idle_until = next_observed(self._custom, step)
            return Action.__members__.get(self._custom(step).name, Action.NONE)
        if self._schedule == "all":
            return Action.RECORD
        if not self._first_window_left:
            return self._toward(self._later_window())
        if step < self._warmup_steps:
            return Action.WARMUP
        return Action.RECORD if self._first_window_left > 1 else Action.RECORD_AND_SAVE

    def _later_window(self) -> range:
        window = later_window(self.step)
        if self.step in window and window != self._reached:
            self._reached = window
            if not self.spacing.takes(window):
                self._passed_over = window
        return later_window(window.stop) if window == self._passed_over else window

    def _toward(self, window: range) -> Action:
        if self.step in window:
            return self._within(window)
        if self._capture.start <= self.step:
            self.idle_until = window.start
        return Action.NONE

    def _within(self, window: range) -> Action:
        return Action.RECORD_AND_SAVE if self.step == window[-1] else Action.RECORD

    @staticmethod
    def _window_after(step: int) -> range:
        start = 1 << (step + LATER_WINDOW_STEPS).bit_length()  # the same on every rank
        return range(start, start + LATER_WINDOW_STEPS)
