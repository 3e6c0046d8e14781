"""Listens for the statement that `--step-at` names."""

import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.shield import raise_later
from torchblame.record.steps.places import statement_lines

Trace = Callable[[FrameType, str, Any], Any]

_TOOL_IDS = (5, 3, 4)  # the others are kept for debuggers, coverage and cProfile


def hook_line(place: str, on_done: Callable[[], None]) -> Callable[[], None]:
    """Calls `on_done` each time that the statement at `FILE:LINE` has run. Returns the undoing."""
    statement = _Statement(place, on_done)
    return _monitor(statement) if hasattr(sys, "monitoring") else _Tracing(statement).remove


class _Statement:
    def __init__(self, place: str, on_done: Callable[[], None]) -> None:
        file, _, line = place.rpartition(":")
        self._file = os.path.realpath(file)
        self._name = os.path.basename(file)
        self._lines = statement_lines(file, int(line))
        self._on_done = on_done
        self._holders: dict[CodeType, bool] = {}
        self._running: set[int] = set()  # the frames that are in it

    @never_compile
    def is_in(self, code: CodeType) -> bool:
        if not code.co_filename.endswith(self._name):
            return False
        if code not in self._holders:
            # A comprehension or a lambda in the statement has code of its own.
            inline = code.co_name.startswith("<") and code.co_name != "<module>"
            has_line = any(line in self._lines for _, _, line in code.co_lines() if line)
            is_file = os.path.realpath(code.co_filename) == self._file
            self._holders[code] = has_line and is_file and not inline
        return self._holders[code]

    @never_compile
    def went_to(self, frame: FrameType, line: int | None) -> None:
        """`line` is None when the frame is left."""
        if line is not None and line in self._lines:
            self._running.add(id(frame))
        elif id(frame) in self._running:
            self._running.discard(id(frame))
            try:
                self._on_done()
            except SystemExit:  # at once, so that nothing after the last step runs
                raise
            except BaseException as error:  # the program's. Python drops a tracer that raises.
                raise_later(error)


def _monitor(statement: _Statement) -> Callable[[], None]:
    monitoring = vars(sys)["monitoring"]
    events = monitoring.events
    tool = next(id for id in _TOOL_IDS if monitoring.get_tool(id) is None)

    @never_compile
    def on_line(code: CodeType, line: int) -> Any:
        if not statement.is_in(code):
            return monitoring.DISABLE
        monitoring.set_local_events(tool, code, events.PY_RETURN | events.PY_YIELD)
        return statement.went_to(sys._getframe(1), line)

    @never_compile
    def on_leaving(_code: CodeType, _offset: int, _value: object) -> None:
        statement.went_to(sys._getframe(1), None)

    callbacks = {events.LINE: on_line, events.PY_RETURN: on_leaving, events.PY_YIELD: on_leaving}
    monitoring.use_tool_id(tool, "torchblame --step-at")
    for event, callback in callbacks.items():
        monitoring.register_callback(tool, event, callback)
    monitoring.set_events(tool, events.LINE)

    def remove() -> None:
        monitoring.set_events(tool, 0)
        for event in callbacks:
            monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)

    return remove


class _Tracing:
    """Python 3.11 has one trace function a thread. We take it, and pass events on to any other."""

    def __init__(self, statement: _Statement) -> None:
        self._statement = statement
        self._thread = threading.get_ident()
        self._set, self._get = sys.settrace, sys.gettrace
        other: Any = sys.gettrace()
        self._other: Any = other
        self._patches = Patches()
        self._patches.replace(sys, "settrace", lambda _: self._settrace)
        self._patches.replace(sys, "gettrace", lambda _: self._gettrace)
        self._settrace(other)

    def remove(self) -> None:
        self._patches.undo()
        if threading.get_ident() == self._thread:
            self._set(self._other)

    @never_compile
    def _settrace(self, other: Trace | None) -> None:
        if threading.get_ident() != self._thread:
            self._set(other)
            return
        self._other = other
        self._watch_running_frames()
        self._set(self._on_call)

    @never_compile
    def _gettrace(self) -> Any:
        return self._other if threading.get_ident() == self._thread else self._get()

    @never_compile
    def _watch_running_frames(self) -> None:
        frame: FrameType | None = sys._getframe()
        while frame:
            if self._statement.is_in(frame.f_code):
                frame.f_trace, frame.f_trace_lines = self._watcher(frame.f_trace), True
            frame = frame.f_back

    @never_compile
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        other = self._other and self._other(frame, event, argument)
        return self._watcher(other) if self._statement.is_in(frame.f_code) else other

    @never_compile
    def _watcher(self, other: Trace | None) -> Trace:
        if hasattr(other, "watches_statement"):
            assert other
            return other

        @never_compile
        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if other and self._other:
                other(frame, event, argument)
                frame.f_trace_lines = True
            if event in ("line", "return"):
                self._statement.went_to(frame, frame.f_lineno if event == "line" else None)

        on_event.watches_statement = True  # type: ignore[attr-defined]
        return on_event
