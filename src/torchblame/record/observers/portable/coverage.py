"""When the portable recorder could not see, and what the user is told of it."""

import sys
from collections import deque
from time import perf_counter_ns

from torchblame.record.rows import Rows

_FOREVER = 2**63


class Coverage:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._gaps: deque[tuple[int, int]] = deque(maxlen=16)
        self._blind_since_ns: int | None = None

    def set_blind(self, blind: bool) -> None:
        if blind:
            self._blind_since_ns = self._blind_since_ns or perf_counter_ns()
        elif self._blind_since_ns:
            self.add_gap(self._blind_since_ns)
            self._blind_since_ns = None

    def add_gap(self, since_ns: int) -> None:
        self._gaps.append((since_ns, perf_counter_ns()))

    def covers(self, start_ns: int, end_ns: int) -> bool:
        gaps = [*self._gaps, (self._blind_since_ns or _FOREVER, _FOREVER)]
        return all(until_ns <= start_ns or since_ns >= end_ns for since_ns, until_ns in gaps)

    def other_profiler(self) -> None:
        self._rows.warn(
            "other-profiler",
            "the program runs torch.profiler, which the portable recorder cannot run beside, so "
            "those steps are timed but not recorded. The native recorder can: see "
            "`torchblame doctor`.",
        )

    def other_tracer(self) -> None:
        cause = (
            "every sys.monitoring tool id is taken"
            if hasattr(sys, "monitoring")
            else "a debugger or coverage tool holds this Python's one trace function"
        )
        self._rows.warn(
            "other-tracer",
            f"{cause}, so the portable recorder has operators but no lines while that lasts. "
            "The native recorder needs neither: see `torchblame doctor`.",
        )

    def uncovered_thread(self, name: str) -> None:
        self._rows.note(
            "threads-not-covered",
            f"the operators of thread {name} are missing from some or all steps. The portable "
            "recorder follows another thread only through its line events, which Python 3.11 "
            "gives only for one started inside a window. The native recorder covers every thread.",
        )

    def no_memory(self) -> None:
        self._rows.note(
            "memory-not-covered",
            "tensor memory is not followed: the portable recorder needs Kineto for it, which "
            "would wake this machine's GPU or is held by another thread or by Nsight. For a CPU "
            "run, set CUDA_VISIBLE_DEVICES to nothing, or use the native recorder.",
        )

    def fault(self, error: Exception) -> None:
        self._rows.warn(
            "recorder-failed",
            f"recording has stopped after a fault in torchblame ({error!r}). Training goes on, "
            "and what was recorded can be read.",
        )
