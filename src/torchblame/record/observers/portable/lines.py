"""Turns line tracing on and off for all threads."""

import sys
import threading
from collections.abc import Callable, Iterator
from time import perf_counter_ns
from types import FrameType

from torchblame.record.hooking.native_ids import native_id_of
from torchblame.record.observers.portable.coverage import Coverage
from torchblame.record.observers.portable.hooks import frames_from, open_hooks
from torchblame.record.observers.portable.threads import Lanes
from torchblame.record.observers.portable.tracer import Tracer
from torchblame.record.program.sources import package_of


class Lines:
    def __init__(
        self,
        tracer: Tracer,
        lanes: Lanes,
        coverage: Coverage,
        attend: Callable[[], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self.on = False
        self.hooks = open_hooks(tracer, attend, on_fault)
        self._tracer = tracer
        self._lanes = lanes
        self._coverage = coverage
        self._intact_ns = 0

    def start(self) -> None:
        """Also to go on."""
        self.check()
        if not self.on:
            self._tracer.forget_frames()
        if not self.hooks.start():
            self._coverage.other_tracer()
            return
        if not self.on and self.hooks.intact():
            self.on = True
            self._tracer.join(sys._getframe(), self._lanes.own())
            for thread, frame in _other_threads():
                if self.hooks.traces(frame) and thread.ident and (known := native_id_of(thread)):
                    self._tracer.join(frame, self._lanes.of(thread.ident, known))
        self._intact_ns = perf_counter_ns()

    def check(self) -> None:
        """A debugger takes the trace function without a word, and Python drops one that raises."""
        if self.on and not self.hooks.intact():
            ending = sys.exception() or getattr(sys, "last_value", None)
            if not isinstance(ending, KeyboardInterrupt):  # what came before Ctrl-C is sound
                self._coverage.add_gap(self._intact_ns)
                if not self.hooks.was_dropped():
                    self._coverage.other_tracer()
            self.stop()

    def stop(self) -> None:
        self.on = False
        self.hooks.stop()
        for lane in list(self._lanes.values()):
            lane.end()

    def note_unseen_threads(self) -> None:
        for thread, frame in _other_threads():
            runs_users_code = any(not package_of(f.f_code.co_filename) for f in frames_from(frame))
            if runs_users_code and not (self.on and self.hooks.traces(frame)):
                self._coverage.uncovered_thread(thread.name)

    def watch(self, ident: int) -> None:
        if frame := sys._current_frames().get(ident):
            self.hooks.watch_thread(frame, ident)


def _other_threads() -> Iterator[tuple[threading.Thread, FrameType]]:
    others = [thread for thread in threading.enumerate() if thread.ident != threading.get_ident()]
    frames = sys._current_frames() if others else {}
    return ((thread, frames[thread.ident]) for thread in others if thread.ident in frames)
