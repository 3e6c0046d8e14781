"""Notices torch.compile's work from the log that it keeps anyway, so nothing is hooked."""

import itertools

from torchblame.record.compat import compilation_log, read_compilation
from torchblame.record.observer import Observer
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, SpanKind


class CompileWatch:
    def __init__(self, observer: Observer, rows: Rows, epoch_offset_ns: int) -> None:
        self._observer = observer
        self._rows = rows
        self._epoch_offset_ns = epoch_offset_ns
        log = compilation_log()
        self._newest = log[-1] if log else None

    def poll(self, thread: int) -> bool:
        """Whether anything was compiled since the last call."""
        log = compilation_log()
        if not log or log[-1] is self._newest:
            return False
        entries = list(log)
        fresh = list(itertools.takewhile(lambda e: e is not self._newest, reversed(entries)))
        self._newest = entries[-1]
        name = self._observer.name("torch.compile")
        for done in filter(None, map(read_compilation, reversed(fresh))):
            start_ns = done.epoch_ns - self._epoch_offset_ns
            self._rows["compiles"].append((start_ns, *done[1:]))
            self._rows["spans"].append(
                (thread, SpanKind.COMPILE, name, start_ns, done.dur_ns, NONE, NONE)
            )
        return True
