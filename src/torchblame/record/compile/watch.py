"""Notices torch.compile's work from the log that it keeps anyway, so nothing is hooked."""

import itertools
import sys
from typing import Any

from torchblame.record.compile.graph_lines import GraphLines
from torchblame.record.hooking.compat import Compilation, compilation_log, read_compilation
from torchblame.record.hooking.import_watch import after_import
from torchblame.record.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, RESUMED_FUNCTION, SpanKind

# Dynamo keeps 64 entries, and a first step with many graph breaks makes more.
_LOG_LENGTH = 2048


class CompileWatch:
    def __init__(self, observer: Observer, rows: Rows, epoch_offset_ns: int, lines: bool) -> None:
        self._observer = observer
        self._rows = rows
        self._epoch_offset_ns = epoch_offset_ns
        log = compilation_log()
        self._newest = log[-1] if log else None
        self._own_length: int | None = None
        self._cancel = after_import("torch._dynamo.utils", self._lengthen_log)
        self._lines = GraphLines(observer, rows) if lines else None

    def remove(self) -> None:
        self._cancel()
        if self._own_length and compilation_log().maxlen == _LOG_LENGTH:
            _resize_log(self._own_length)
        if self._lines:
            self._lines.remove()

    def poll(self, thread: int) -> bool:
        """Whether anything was compiled since the last call."""
        log = compilation_log()
        compiled = bool(log) and log[-1] is not self._newest
        if compiled:
            self._note_fresh(list(log), thread)
        if self._lines:
            self._lines.poll(compiled)
        return compiled

    def _note_fresh(self, entries: list[Any], thread: int) -> None:
        fresh = list(itertools.takewhile(lambda e: e is not self._newest, reversed(entries)))
        self._newest = entries[-1]
        name = self._observer.name("torch.compile")
        for entry in reversed(fresh):
            if done := read_compilation(entry):
                done = done if done.file else _named_as_forward(done, entry, entries)
                start_ns = done.epoch_ns - self._epoch_offset_ns
                done = done._replace(function=RESUMED_FUNCTION.sub(r"\1", done.function))
                self._rows["compiles"].append((start_ns, *done[1:]))
                self._rows["spans"].append(
                    (thread, SpanKind.COMPILE, name, start_ns, done.dur_ns, NONE, NONE)
                )

    def _lengthen_log(self) -> None:
        length = getattr(compilation_log(), "maxlen", None)
        if length and length < _LOG_LENGTH:
            self._own_length = length
            _resize_log(_LOG_LENGTH)


def _resize_log(length: int) -> None:
    if resize := getattr(sys.modules["torch._dynamo.utils"], "set_compilation_metrics_limit", None):
        resize(length)


def _named_as_forward(backward: Compilation, entry: Any, entries: list[Any]) -> Compilation:
    """Backward is compiled at its first run, and logged with only its forward's id."""
    for other in reversed(entries):
        forward = read_compilation(other) if _id_of(other) == _id_of(entry) else None
        if forward and forward.file:
            return forward._replace(epoch_ns=backward.epoch_ns, dur_ns=backward.dur_ns, reason="")
    return backward


def _id_of(entry: Any) -> str:
    return str(getattr(entry, "compile_id", id(entry)))
