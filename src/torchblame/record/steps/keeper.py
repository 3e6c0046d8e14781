"""Keeps the open step, writes each one's row, and turns the observer on and off to match."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from torchblame.record.compile.watch import CompileWatch
from torchblame.record.memory.levels import MemoryLevels
from torchblame.record.observers.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.record.steps.cpu_levels import CpuLevels
from torchblame.record.steps.finder import TRAIN
from torchblame.record.steps.plan import StepPlan
from torchblame.record.steps.schedule import Action, Plan
from torchblame.store.schema import NONE, SpanKind

# Our work between two steps is in neither; inside a step, it is marked from this length on.
_OWN_WORK_NOTED_NS = 20_000
_ENDINGS = ("run", "error")  # ways in which a step is found that is no pass of the loop
_IDLE = ("optimizer", False, False, False, False, False)  # the rest of such a step's row


class StepKeeper:
    def __init__(
        self,
        observer: Observer,
        rows: Rows,
        levels: MemoryLevels | None,
        compiles: CompileWatch,
        schedule: str,
        custom: Plan | None,
        on_switch: Callable[[bool], None],
    ) -> None:
        self.stage: str | None = TRAIN
        self.start_ns = time.perf_counter_ns()
        self.thread = threading.get_native_id()
        self.closed = 0
        self.speaks = False  # warnings are printed too, where no summary follows
        self.observing_since_ns: int | None = None
        self.finished_windows: list[tuple[int, int, str]] = []
        self.plans: dict[str, StepPlan] = defaultdict(lambda: StepPlan(schedule, custom))
        self._observer = observer
        self._rows = rows
        self._step_rows = rows["steps"]
        self._levels = levels
        self._cpu = CpuLevels(rows)
        self._compiles = compiles
        self._schedule = schedule
        self._on_switch = on_switch
        self._open_start = True
        self._halted_ns: int | None = None
        self._thinned = False
        self._device_since_ns: int | None = None
        self._windows: dict[str, tuple[int, int]] = {}  # the open one of each stage
        self._held: deque[tuple[Any, ...]] = deque()  # rows that wait for their events
        self._observed_step_ended = False

    @property
    def observing(self) -> bool:
        return self.observing_since_ns is not None and self._halted_ns is None

    def close(self, stage: str, end_ns: int, found_by: str, sound: bool = True) -> None:
        plan = self.plans[stage]
        step = plan.step
        if self._thinned:
            plan.thin()
        action, warmup = plan.advance(self._compiles.poll(self.thread))
        observed = recorded = device = False
        rows = self._step_rows
        if self.observing_since_ns is not None:
            rows, self._observed_step_ended = self._held, True
            observed = self.observing_since_ns <= self.start_ns and self._whole(end_ns)
            if found_by in _ENDINGS:
                recorded = observed and found_by == "run"
            else:
                observed &= sound or self._schedule == "all"
                recorded = observed and action in (Action.RECORD, Action.RECORD_AND_SAVE)
            since_ns = self._device_since_ns
            device = observed and since_ns is not None and since_ns <= self.start_ns
            if recorded:
                self._windows[stage] = (self._windows.get(stage, (self.start_ns,))[0], end_ns)
        open_start = self._open_start and found_by != "batch"
        warmup = warmup and found_by not in _ENDINGS
        flags = (open_start, warmup, observed, recorded, device)
        rows.append((stage, step, self.thread, self.start_ns, end_ns, found_by, *flags))
        self._cpu.end_step(self.thread, end_ns)
        if self._levels:
            self._levels.end_step(end_ns)
        if action is Action.RECORD_AND_SAVE:
            self._end_window(stage)
        self.closed += 1
        self._open_start &= stage != TRAIN
        self.stage, self.start_ns = stage, end_ns

    def close_idle(self, end_ns: int) -> bool:
        """The short way to end a training step, if neither it nor the next one is observed.

        Most steps are such, and each has pushed our code out of the processor's caches.
        """
        if self.stage != TRAIN or self.observing_since_ns is not None:
            return False
        plan = self.plans[TRAIN]
        if self._thinned:
            plan.thin()
        if plan.step + 1 >= plan.idle_until:
            return False
        thread = self.thread
        self._step_rows.append((TRAIN, plan.step, thread, self.start_ns, end_ns, *_IDLE))
        self._cpu.end_step(thread, end_ns)
        if self._levels:
            self._levels.end_step(end_ns)
        plan.step += 1
        self.closed += 1
        self.start_ns = time.perf_counter_ns()
        return True

    def reopen(self, stage: str | None, start_ns: int) -> None:
        self.stage, self.start_ns = stage, start_ns

    def begin_by_hand(self) -> None:
        """The program says where its steps begin, so there is no start-up to look for."""
        self._open_start = False

    def settle(self) -> None:
        """Observe or not, as the open step needs."""
        plan = self.plans[self.stage] if self.stage else None
        # Until the first step has ended, only the events can tell what the steps are.
        wanted = (plan and not plan.idle) or not self.closed
        if self._halted_ns is not None:
            self._stop()
            wanted = wanted and self.start_ns >= self._halted_ns
        if self._observed_step_ended:
            self._observed_step_ended = False
            if self._observer.end_step(bool(wanted)):
                self._release_rows()
        if wanted:
            self._start(bool(plan and plan.wants_device))
        else:
            self._stop()

    def resume(self, paused_ns: int) -> None:
        """Hand the thread back to the program, which has been waiting since `paused_ns`."""
        now_ns = time.perf_counter_ns()
        if self.start_ns >= paused_ns:
            self.start_ns = now_ns
        elif self.observing_since_ns is not None and now_ns - paused_ns > _OWN_WORK_NOTED_NS:
            name = self._observer.name("torchblame")
            span = (self.thread, SpanKind.OWN, name, paused_ns, now_ns - paused_ns, NONE, NONE)
            self._rows["spans"].append(span)

    def halt(self) -> None:
        """From the writer's thread: the open step has captured too much."""
        if self._halted_ns is None and self.observing_since_ns is not None:
            self._halted_ns = time.perf_counter_ns()
            self._observer.halt()
            self._on_switch(False)

    def thin(self) -> None:
        self._thinned = True

    def finish(self, now_ns: int, failed: bool) -> None:
        if self.stage and not self.closed:
            if self._halted_ns is not None:
                seconds = (self._halted_ns - self.start_ns) / 1e9
                self._rows.note(
                    "run-cut",
                    f"No steps were found, and only the first {seconds:.1f} s were recorded. "
                    "Mark steps with torchblame.profile's step(), or use --all-steps.",
                )
            self.close(self.stage, self._halted_ns or now_ns, "run")
        elif self.stage and failed:
            self.close(self.stage, now_ns, "error")
        self._compiles.poll(self.thread)
        self._cpu.close()
        self._note_unfinished_schedule()
        for stage in list(self._windows):
            self._end_window(stage)
        self._stop()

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
                aloud=self.speaks,
            )

    def _whole(self, end_ns: int) -> bool:
        if self._observer.lost_events():
            self._rows.note(
                "events-lost",
                "Events came faster than they could be written, so some steps are left out. "
                "Record fewer steps, or write to a faster disk.",
            )
            return False
        if not self._observer.covers(self.start_ns, end_ns):
            return False
        if self._halted_ns is None or end_ns <= self._halted_ns:
            return True
        if self.closed and not self._thinned:
            self._rows.note(
                "step-too-large",
                "A step ran more than a million operators and is left out. --all-steps records it.",
            )
        return False

    def _start(self, device: bool) -> None:
        collecting = self._observer.start(device)
        now_ns = time.perf_counter_ns()
        self._device_since_ns = (self._device_since_ns or now_ns) if collecting else None
        if self.observing_since_ns is None:
            self.observing_since_ns = now_ns
            self._halted_ns = None
            self._on_switch(True)

    def _stop(self) -> None:
        if self.observing_since_ns is not None:
            self.observing_since_ns = self._device_since_ns = None
            self._observer.stop()
            self._release_rows()
            self._on_switch(False)

    def _release_rows(self) -> None:
        self._step_rows.extend(self._held)
        self._held.clear()

    def _end_window(self, stage: str) -> None:
        if window := self._windows.pop(stage, None):
            self.finished_windows.append((*window, stage))
