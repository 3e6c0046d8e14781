"""Keeps the open step, writes each one's row, and turns the observer on and off to match."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from torchblame.record.parts import Clock, Parts, Step, tell
from torchblame.record.protocols import WindowControl
from torchblame.record.rows import Rows
from torchblame.record.steps.finder import TRAIN
from torchblame.record.steps.plan import StepPlan
from torchblame.record.steps.schedule import LATER_WINDOW_STEPS, Action, Plan

_ENDINGS = ("run", "error")  # ways in which a step is found that is no pass of the loop
_UNOBSERVED = (False,) * 5  # the flags in such a step's row
_MARKS_WITH_SHAPES = range(2, 64)


class Capture(Enum):
    OFF = auto()
    ON = auto()
    HALTED = auto()  # by the writer's thread; the loop's has yet to stop the observer


class Window(NamedTuple):
    start_ns: int
    end_ns: int
    stage: str


class StepKeeper:
    def __init__(
        self,
        observer: WindowControl,
        rows: Rows,
        parts: Parts,
        clock: Clock,
        schedule: str,
        custom: Plan | None = None,
        has_compiled: Callable[[int], bool] = lambda thread: False,
        warn_aloud: bool = False,
    ) -> None:
        """`has_compiled` says whether anything was compiled since it was last asked."""
        self.stage: str | None = TRAIN
        self.start_ns = clock()
        self.thread = threading.get_native_id()
        self.closed = 0
        self.capture = Capture.OFF
        self.capture_since_ns = 0
        self.short_way_until_ns = 0  # when the session next wants to hear of a step
        self.finished_windows: deque[Window] = deque()
        self.plans: dict[str, StepPlan] = defaultdict(lambda: StepPlan(schedule, custom))
        self._observer = observer
        self._rows = rows
        self._step_rows = rows["steps"]
        self._parts = parts
        self._clock = clock
        self._schedule = schedule
        self._has_compiled = has_compiled
        self._warn_aloud = warn_aloud
        self._holds_startup = True  # the open step began with the recording
        self._told_stage: str | None = None
        self._recent_train: deque[Step] = deque(maxlen=2)
        self._marked_ns = self._last_end_ns = self._halted_ns = 0
        self._closed_when_halted = self._early_marks = 0
        self._thinned = False
        self._requests: deque[int] = deque(maxlen=1)  # the length of an extra window
        self._device_since_ns: int | None = None
        self._windows: dict[str, Window] = {}  # the open one of each stage
        self._held: deque[Step] = deque()  # rows that wait for their events
        self._held_windows: list[Window] = []
        self._observed_step_ended = self._observer_holds_events = False
        self._switching = False  # still true afterwards if an exception cut that short

    @property
    def observing(self) -> bool:
        return self.capture is Capture.ON

    @property
    def train_steps(self) -> int:
        return self.plans[TRAIN].step

    @property
    def recent_train_ns(self) -> int:
        """The shorter of the last two training steps."""
        return min((step.end_ns - step.start_ns for step in self._recent_train), default=0)

    def may_end(self, now_ns: int) -> None:
        """At each moment that may later be given to `close`. That of the call itself needs none."""
        if not self.closed:
            # Steps that are believed late have passed by then, so a repeat must do for shapes.
            self._early_marks += 1
            self._observer.want_shapes(self._early_marks in _MARKS_WITH_SHAPES)
        if now_ns > self._marked_ns:
            self._marked_ns = now_ns
            tell(self._parts.step_may_end, now_ns)

    def close(self, stage: str, end_ns: int, found_by: str, sound: bool = True) -> None:
        """End the open step as one of `stage`, and open the next."""
        if end_ns < self.start_ns:  # a moment from before an interruption
            return
        self.may_end(end_ns)
        plan, start_ns = self.plans[stage], self.start_ns
        number = plan.step
        if found_by == "no-grad":
            plan.expect_long_steps()
        if self._thinned:
            plan.thin()
        if self.capture is Capture.OFF:
            plan.spacing.lengths.append(end_ns - start_ns)
        action, warmup = plan.advance(self._has_compiled(self.thread))
        observed = recorded = device = False
        if self.capture is not Capture.OFF:
            self._observed_step_ended = self._observer_holds_events = True
            observed = self.capture_since_ns <= start_ns and self._captured_whole(end_ns)
            if found_by in _ENDINGS:
                recorded = observed and found_by == "run"
            else:
                observed &= sound or self._schedule == "all"
                recorded = observed and action in (Action.RECORD, Action.RECORD_AND_SAVE)
            since_ns = self._device_since_ns
            device = observed and since_ns is not None and since_ns <= start_ns
            if recorded:
                first = self._windows.get(stage)
                self._windows[stage] = Window(first.start_ns if first else start_ns, end_ns, stage)
        open_start = self._holds_startup and stage == TRAIN and found_by != "batch"
        flags = (open_start, warmup and found_by not in _ENDINGS, observed, recorded, device)
        step = Step(stage, number, self.thread, start_ns, end_ns, found_by, *flags)
        self.closed += 1
        self._holds_startup &= stage != TRAIN
        self.stage, self.start_ns, self._last_end_ns = stage, end_ns, end_ns
        self._held.append(step)
        if stage == TRAIN:
            self._recent_train.append(step)
        if found_by not in _ENDINGS:
            self._tell_stage(stage, end_ns if open_start else start_ns)
        tell(self._parts.step_ended, step)
        if action is Action.RECORD_AND_SAVE:
            self._end_window(stage)

    def close_unobserved(self, end_ns: int, found_by: str) -> bool:
        """The short way to end a training step, if neither it nor the next one is observed.

        Most steps are such, and each has pushed our code out of the processor's caches.
        """
        if self.stage != TRAIN or self.capture is not Capture.OFF or self._requests or self._held:
            return False
        plan = self.plans[TRAIN]
        if self._thinned:
            plan.thin()
        number, start_ns = plan.step, self.start_ns
        if number + 1 >= plan.idle_until or end_ns >= self.short_way_until_ns or end_ns < start_ns:
            return False
        for step_may_end in self._parts.step_may_end:
            step_may_end(end_ns)
        row = (TRAIN, number, self.thread, start_ns, end_ns, found_by, *_UNOBSERVED)
        step = tuple.__new__(Step, row)  # without running Python code
        plan.step += 1
        plan.spacing.lengths.append(end_ns - start_ns)
        self.closed += 1
        self.start_ns = self._last_end_ns = end_ns
        self._step_rows.append(step)
        self._recent_train.append(step)
        for step_ended in self._parts.step_ended:
            step_ended(step)
        self.start_ns = self._clock()
        return True

    def reopen(self, stage: str | None, start_ns: int) -> None:
        """Drop the open step, and open one of `stage`."""
        self.stage, self.start_ns = stage, max(start_ns, self._last_end_ns)
        if self.closed or not self._holds_startup:
            self._tell_stage(stage, self.start_ns)

    def begin_by_hand(self) -> None:
        """The program says where its steps begin, so there is no start-up to look for."""
        self._holds_startup = False

    def move_to(self, thread: int) -> None:
        self.thread = thread
        tell(self._parts.loop_moved, thread)

    def request_window(self, steps: int = LATER_WINDOW_STEPS) -> bool:
        """From any thread."""
        granted = self._schedule == "default" and not self._thinned
        if granted:
            self._requests.append(steps)
        return granted

    def switch_observer(self) -> None:
        """Observe or not, as the open step needs."""
        self._switching = True
        plan = self.plans[self.stage] if self.stage else None
        if plan and self._requests:
            plan.add_window(self._requests.pop())
        # Until the first step has ended, only the events can tell what the steps are.
        wanted = bool(plan and not plan.idle) or not self.closed
        if self.capture is Capture.HALTED:
            self._stop()
        wanted = wanted and self.start_ns >= self._halted_ns
        # Not in start-up, which has many operators and is in no sum.
        is_stepping = self.closed or self._early_marks in _MARKS_WITH_SHAPES
        self._observer.want_shapes(bool(is_stepping and plan and plan.in_first_window))
        if self._observed_step_ended:
            self._observed_step_ended = False
            self._observer_holds_events = not self._observer.end_step(wanted)
        if wanted:
            self._start(bool(plan and not plan.idle))
        else:
            self._stop()
        self._switching = False
        if self._held and not self._observer_holds_events:
            self._release_if_complete()

    def recover(self) -> None:
        """An exception of the program's has cut short any one of these methods."""
        for plan in self.plans.values():
            plan.plan_step()
        if self._switching:
            self.capture = Capture.ON  # for all we know
            self._stop()
        if self.closed:
            self.start_ns = self._clock()

    def halt(self) -> None:
        """From any thread: capture no more of the open step."""
        if self.capture is Capture.ON:
            self._halted_ns, self._closed_when_halted = self._clock(), self.closed
            self.capture = Capture.HALTED
            self._observer.halt()
            tell(self._parts.window_closed)

    def thin(self) -> None:
        """From any thread: the size limit is reached."""
        self._thinned = True

    def finish(self, end_ns: int, now_ns: int, error: BaseException | None) -> None:
        """`end_ns` is when the program's own work ended."""
        if self.stage and not self.closed:
            if self._halted_ns:
                seconds = (self._halted_ns - self.start_ns) / 1e9
                self._rows.note(
                    "run-cut",
                    f"No steps were found, and only the first {seconds:.1f} s were recorded. "
                    "Mark steps with torchblame.profile's step(), or use --all-steps.",
                )
            self.close(self.stage, self._halted_ns or end_ns, "run")
        elif self.stage and error is not None:
            self.close(self.stage, end_ns, "error")
        self._has_compiled(self.thread)
        self._note_unfinished_schedule()
        for stage in list(self._windows):
            self._end_window(stage)
        tell(self._parts.run_ended, now_ns, error)
        self._stop()
        self.release()

    def release(self) -> None:
        """Pass on the steps and windows that wait for their events."""
        held, windows = self._held, self._held_windows
        self._held, self._held_windows = deque(), []
        self._step_rows += held
        self.finished_windows += windows

    def _release_if_complete(self) -> None:
        if not any(awaits_events() for awaits_events in self._parts.awaits_events):
            self.release()

    def _tell_stage(self, stage: str | None, at_ns: int) -> None:
        if stage != self._told_stage:
            self._told_stage = stage
            tell(self._parts.stage_changed, stage, at_ns)

    def _note_unfinished_schedule(self) -> None:
        if self._schedule in ("default", "all") or not self.plans:
            return
        stage = next((stage for stage in (TRAIN, *self.plans) if self.plans[stage].step), TRAIN)
        plan, inside = self.plans[stage], stage in self._windows
        if inside or not plan.windows_done:
            place = "inside a window" if inside else "before the schedule's first window"
            self._rows.note(
                "schedule-unfinished",
                f"The run ended after {plan.step} steps, {place}; what was observed is kept. "
                "Run more steps, or shorten the schedule.",
                aloud=self._warn_aloud,
            )

    def _captured_whole(self, end_ns: int) -> bool:
        if self._observer.lost_events():
            self._rows.note(
                "events-lost",
                "Events came faster than they could be written, so some steps are left out. "
                "Record fewer steps, or write to a faster disk.",
            )
            return False
        if not self._observer.covers(self.start_ns, end_ns):
            return False
        if self.capture is Capture.ON or end_ns <= self._halted_ns:
            return True
        if 0 < self.closed == self._closed_when_halted and not self._thinned:
            self._rows.note(
                "step-too-large",
                "A step ran more than a million operators and is left out. --all-steps records it.",
            )
        return False

    def _start(self, device: bool) -> None:
        collecting = self._observer.start(device)
        now_ns = self._clock()
        self._device_since_ns = (self._device_since_ns or now_ns) if collecting else None
        if self.capture is Capture.OFF:
            self.capture_since_ns, self._halted_ns = now_ns, 0
            self.capture = Capture.ON
            tell(self._parts.window_opened)

    def _stop(self) -> None:
        if self.capture is not Capture.OFF:
            was_on = self.capture is Capture.ON
            self.capture, self._device_since_ns = Capture.OFF, None
            self._observer.stop()
            self._observer_holds_events = False
            if was_on:
                tell(self._parts.window_closed)

    def _end_window(self, stage: str) -> None:
        if window := self._windows.pop(stage, None):
            self._held_windows.append(window)
