"""Connects the pulse to a session."""

import threading
from collections import deque

from torchblame.record.hooking.native_ids import native_id_of
from torchblame.record.hooking.shield import suppress
from torchblame.record.parts import Part, PartContext, Step
from torchblame.record.pulse import early
from torchblame.record.pulse.counts import StackTree
from torchblame.record.pulse.pulses import identity_of, start_pulse
from torchblame.record.pulse.resident import ResidentLog, resident_bytes
from torchblame.record.pulse.steering import Steering
from torchblame.record.pulse.stretches import Stretches
from torchblame.store.heartbeat import heartbeat_files, heartbeat_path
from torchblame.store.schema.pulse import UNCHECKED_PYTHON

_LEAST_GAP_NS = 10**9  # the writer's thread wakes often inside a window


class PulsePart(Part):
    """The loop's thread only hands over its steps. The writer's does the counting."""

    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._steps: deque[Step] = deque()
        self._has_stepped = self._ended = self._stopped = False
        self._counting = threading.Lock()
        self._counted_ns = 0
        self._tree = StackTree(context.observer.child_stack)
        start_ns, thread = context.meta.start_ns, threading.get_native_id()
        self._stretches = Stretches(context.rows, self._tree, start_ns, thread)
        self._resident = ResidentLog(context.rows["resident"], context.folder, start_ns)
        self._steering = Steering(context.request_window)
        self._take_over_from_start()
        self._identity = identity_of(context.meta)
        self._pulse = start_pulse(
            heartbeat_path(context.folder),
            self._identity,
            context.settings.stacks,
            context.observer.ignore_this_thread,
        )
        self._note_step = self._pulse.note_step

    def step_ended(self, step: Step) -> None:
        self._steps.append(step)
        self._note_step(step.thread, step.end_ns)

    def stage_changed(self, stage: str | None, at_ns: int) -> None:
        self._has_stepped = True
        self._pulse.set_stage(stage or "between")

    def window_opened(self) -> None:
        self._pulse.set_observed(True)

    def window_closed(self) -> None:
        self._pulse.set_observed(not self._has_stepped)

    def tick(self, now_ns: int) -> None:
        if now_ns - self._counted_ns > _LEAST_GAP_NS:
            self._count(now_ns)
            self._renew_identity()

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        self._count(end_ns, last=True)

    def recording_stopped(self) -> None:
        self.close()

    def close(self) -> None:
        if self._stopped:
            return
        self._ended = self._stopped = True
        self._pulse.stop()
        with suppress(OSError):
            for path in heartbeat_files(self._context.folder):
                path.unlink(missing_ok=True)
            self._context.folder.rmdir()  # only if nothing else was ever written there

    def forked(self) -> None:
        self._ended = self._stopped = True
        self._pulse.stop(forked=True)

    def _take_over_from_start(self) -> None:
        """The tables' clock has our own set-up before the program's start, so samples move too."""
        start, start_ns = early.stop(), self._context.meta.start_ns
        if start and self._context.settings.stacks:
            set_up_ns, now_ns = start_ns - start.start_ns, self._context.clock()
            before_set_up = [
                (at_ns + set_up_ns, weight_ns, thread, stack)
                for at_ns, weight_ns, thread, stack in self._tree.add(start.taken)
                if at_ns + set_up_ns <= now_ns
            ]
            self._stretches.add(before_set_up, [], start_ns)
            self._tree.begin_sampler()
        if start:
            self._stretches.add_set_up(start.start_ns, start_ns)

    def _count(self, now_ns: int, last: bool = False) -> None:
        with self._counting:
            if self._ended:
                return
            self._counted_ns, self._ended = now_ns, last
            steps = [self._steps.popleft() for _ in range(len(self._steps))]
            self._stretches.add(self._tree.add(self._pulse.take()), steps, now_ns)
            if self._pulse.misses_short_python(last):
                self._context.rows.note(
                    UNCHECKED_PYTHON,
                    "Other threads were at work, so the portable recorder could not check its "
                    "traced lines against untraced steps. A loop of plain Python may read several "
                    "times too long. The native recorder is exact: see `torchblame doctor`.",
                )
            size = resident_bytes()
            if size:
                self._resident.add(now_ns, size, last)
            if last:
                self._stretches.finish(now_ns)
            else:
                self._steering.add(steps, size)

    def _renew_identity(self) -> None:
        identity = identity_of(self._context.meta)
        identity.thread_names = {
            native_id: thread.name.encode("utf-8", "backslashreplace").decode()
            for thread in threading.enumerate()
            if (native_id := native_id_of(thread))
        }
        if identity != self._identity:
            self._identity = identity
            self._pulse.set_identity(identity)
