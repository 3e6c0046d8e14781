"""Feeds the tracer: through `sys.monitoring`, or through `sys.settrace` on Python 3.11."""

import inspect
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

from torchblame.record.hooking.compat import never_compile, outside_compiler
from torchblame.record.hooking.shield import from_program, raise_later
from torchblame.record.observers.portable.tracer import Tracer

_TOOL_IDS = (4, 3, 5)  # the others are kept for debuggers, coverage and cProfile
# A trace function that traces nothing, and is not Python: a frame has no attribute "call".
_TRACE_NOTHING: Any = getattr


class Hooks(Protocol):
    def start(self) -> bool:
        """Also to go on. Returns False if another tool is in the way."""

    def stop(self) -> None: ...

    def intact(self) -> bool:
        """Whether this thread's events still come."""

    def was_dropped(self) -> bool:
        """Whether they ceased because an exception of the program's passed through a hook."""

    def traces(self, frame: FrameType) -> bool:
        """Whether events come from the thread that is in this frame."""

    def untraced(self, work: Callable[[], None]) -> None: ...

    def watch_thread(self, frame: FrameType, thread: int) -> None:
        """After `stop`, call `on_wake` on the thread of this frame when it next runs."""

    def close(self) -> None: ...


def open_hooks(
    tracer: Tracer, on_wake: Callable[[], None], on_fault: Callable[[Exception], None]
) -> Hooks:
    kind = MonitoringHooks if hasattr(sys, "monitoring") else SettraceHooks
    return kind(tracer, outside_compiler(on_wake), outside_compiler(on_fault))


def frames_from(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


class SettraceHooks:
    def __init__(
        self, tracer: Tracer, on_wake: Callable[[], None], on_fault: Callable[[Exception], None]
    ) -> None:
        self._on = self._raised = False
        enter, line, leave = tracer.enter, tracer.line, tracer.leave

        @never_compile
        def on_error(frame: FrameType, error: Exception) -> None:
            self._raised = True
            if frame.f_code.co_flags & inspect.CO_GENERATOR and from_program(error):
                # Python may be closing it, and would then ignore the exception. No further call
                # of ours may get it either.
                sys.settrace(None)
                return raise_later(error)
            on_fault(error)  # raises it again if it is the program's
            self._raised = False
            return None

        @never_compile
        def on_call(frame: FrameType, _event: str, _argument: object) -> Any:
            if not self._on:
                sys.settrace(None)
                on_wake()
                return None
            try:
                site = enter(frame)
            except Exception as error:
                on_error(frame, error)
                return None
            if site.opaque and frame.f_globals.get("__name__") != "__main__":
                frame.f_trace_lines = False
                sys.settrace(_TRACE_NOTHING)
                return on_opaque_event
            frame.f_trace_lines = site.blamable
            return on_event

        @never_compile
        def on_event(frame: FrameType, event: str, _argument: object) -> Any:
            if not self._on:
                frame.f_trace_lines = True
                if sys.gettrace() is on_call:
                    on_call(frame, "call", None)
                return None
            try:
                if event == "line":
                    frame.f_trace_lines = line(frame, frame.f_lineno)
                elif event == "return":
                    frame.f_trace_lines = True  # a generator may go on under a debugger
                    leave(frame)
            except Exception as error:
                on_error(frame, error)
            return None

        @never_compile
        def on_opaque_event(frame: FrameType, event: str, _argument: object) -> Any:
            if event == "return":
                if sys.gettrace() is _TRACE_NOTHING:
                    sys.settrace(on_call)
                on_event(frame, event, None)

        self._on_call: Any = on_call
        self._on_event, self._on_opaque_event = on_event, on_opaque_event

    def start(self) -> bool:
        present = sys.gettrace()
        if present is not self._on_call:
            if present not in (None, _TRACE_NOTHING):
                return False
            for frame in frames_from(sys._getframe()):
                frame.f_trace, frame.f_trace_lines = self._on_event, True
        if threading.gettrace() is None:
            threading.settrace(self._on_call)
        self._on, self._raised = True, False
        sys.settrace(self._on_call)
        return True

    def stop(self) -> None:
        self._on = False
        if threading.gettrace() is self._on_call:
            threading.settrace(None)
        if self.intact():
            sys.settrace(None)
        for frame in frames_from(sys._getframe()):
            frame.f_trace_lines = True
            if frame.f_trace in (self._on_event, self._on_opaque_event):
                frame.f_trace = None

    def intact(self) -> bool:
        return sys.gettrace() in (self._on_call, _TRACE_NOTHING)

    def was_dropped(self) -> bool:
        """Python then clears only the innermost frame's trace function; a debugger clears all."""
        in_sight = any(map(self.traces, frames_from(sys._getframe())))
        return sys.gettrace() is None and (self._raised or in_sight)

    def traces(self, frame: FrameType) -> bool:
        ours = (self._on_event, self._on_opaque_event)
        return frame.f_trace in ours

    def untraced(self, work: Callable[[], None]) -> None:
        paused = sys.gettrace() is self._on_call
        if paused:
            sys.settrace(None)
        try:
            work()
        finally:
            if paused and self._on:
                sys.settrace(self._on_call)

    def watch_thread(self, frame: FrameType, thread: int) -> None:
        """It keeps its trace function until then."""

    def close(self) -> None:
        self.stop()


@never_compile
def _doorway() -> None:
    pass


class MonitoringHooks:
    def __init__(
        self, tracer: Tracer, on_wake: Callable[[], None], on_fault: Callable[[Exception], None]
    ) -> None:
        self._monitoring = monitoring = vars(sys)["monitoring"]
        self._tool: int | None = None
        self._on = False
        self._waiting: dict[int, Callable[[], None]] = {}
        self._watched: list[CodeType] = []
        self._watched_threads: set[int] = set()
        # For each thread in an import or the compiler: the frame under which nothing is traced.
        self._opaque: dict[int, FrameType] = {}
        opaque, disable = self._opaque, monitoring.DISABLE
        enter, line, leave = tracer.enter, tracer.line, tracer.leave
        get_frame, get_ident = sys._getframe, threading.get_ident

        @never_compile
        def on_start(code: CodeType, _offset: int) -> Any:
            if code is _doorway.__code__:
                return self._do_waiting_work()
            if opaque and get_ident() in opaque:
                return disable
            try:
                frame = get_frame(1)
                if enter(frame).opaque and frame.f_globals.get("__name__") != "__main__":
                    opaque[get_ident()] = frame
            except Exception as error:
                on_fault(error)
            return None

        @never_compile
        def on_line(code: CodeType, number: int) -> Any:
            if not self._on:
                if get_ident() in self._watched_threads:
                    self._wake(on_wake)
                return None
            if opaque and get_ident() in opaque:
                return disable
            try:
                return None if line(get_frame(1), number) else disable
            except Exception as error:
                on_fault(error)

        @never_compile
        def on_leaving(frame: FrameType) -> Any:
            if opaque and (top := opaque.get(get_ident())):
                if top is not frame:
                    return None if top.f_code is frame.f_code else disable
                del opaque[get_ident()]
                monitoring.restart_events()
            try:
                leave(frame)
            except Exception as error:
                on_fault(error)

        @never_compile
        def on_return(code: CodeType, _offset: int, _value: object) -> Any:
            return on_leaving(get_frame(1))

        # These two events cannot be disabled.
        @never_compile
        def on_throw(code: CodeType, _offset: int, _error: object) -> None:
            if not (opaque and get_ident() in opaque):
                try:
                    enter(get_frame(1))
                except Exception as error:
                    on_fault(error)

        @never_compile
        def on_unwind(code: CodeType, _offset: int, _error: object) -> None:
            on_leaving(get_frame(1))

        events = monitoring.events
        self._callbacks = {
            **dict.fromkeys((events.PY_START, events.PY_RESUME), on_start),
            **dict.fromkeys((events.PY_RETURN, events.PY_YIELD), on_return),
            events.LINE: on_line,
            events.PY_THROW: on_throw,
            events.PY_UNWIND: on_unwind,
        }

    def start(self) -> bool:
        monitoring = self._monitoring
        if self._tool is None:
            self._tool = next((id for id in _TOOL_IDS if monitoring.get_tool(id) is None), None)
            if self._tool is None:
                return False
            monitoring.use_tool_id(self._tool, "torchblame")
            for event, callback in self._callbacks.items():
                monitoring.register_callback(self._tool, event, callback)
        if self._opaque.pop(threading.get_ident(), None):  # the loop runs inside an import
            monitoring.restart_events()
        if not self._on:
            self._on = True
            monitoring.set_events(self._tool, sum(self._callbacks))
        return True

    def stop(self) -> None:
        if self._on:
            self._on = False
            self._monitoring.set_events(self._tool, 0)
            if self._opaque:
                self._opaque.clear()
                self._monitoring.restart_events()

    def intact(self) -> bool:
        return self._on

    def was_dropped(self) -> bool:
        return False

    def traces(self, frame: FrameType) -> bool:
        return True

    def untraced(self, work: Callable[[], None]) -> None:
        """Inside a callback, which no tool sees: pybind's methods unbalance cProfile's stack."""
        self._waiting[threading.get_ident()] = work
        _doorway()
        self._do_waiting_work()  # if no event came

    @outside_compiler
    def _do_waiting_work(self) -> None:
        if work := self._waiting.pop(threading.get_ident(), None):
            work()

    def watch_thread(self, frame: FrameType, thread: int) -> None:
        if self._tool is not None and thread not in self._watched_threads:
            self._watched_threads.add(thread)
            for waiting in frames_from(frame):
                self._watched.append(waiting.f_code)
                lines = self._monitoring.events.LINE
                self._monitoring.set_local_events(self._tool, waiting.f_code, lines)
            self._monitoring.restart_events()

    def close(self) -> None:
        self.stop()
        if self._tool is not None:
            self._unwatch()
            for event in self._callbacks:
                self._monitoring.register_callback(self._tool, event, None)
            self._monitoring.free_tool_id(self._tool)
            self._tool = None

    @outside_compiler
    def _wake(self, on_wake: Callable[[], None]) -> None:
        self._watched_threads.discard(threading.get_ident())
        if not self._watched_threads:
            self._unwatch()
        on_wake()

    def _unwatch(self) -> None:
        while self._watched:
            self._monitoring.set_local_events(self._tool, self._watched.pop(), 0)
