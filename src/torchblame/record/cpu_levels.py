"""How long the loop's thread ran in each step, and how long it stood in line for a core."""

import contextlib
import os

from torchblame.record.rows import Rows


class CpuLevels:
    """From Linux's scheduler. Elsewhere there are no rows."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows["step_cpu"]
        self._thread: int | None = None
        self._schedstat: int | None = None
        self._last: tuple[int, int] | None = None

    def end_step(self, thread: int, end_ns: int) -> None:
        if thread != self._thread:
            self.close()
            self._thread = thread
            with contextlib.suppress(OSError):
                self._schedstat = os.open(f"/proc/self/task/{thread}/schedstat", os.O_RDONLY)
        if self._schedstat is None:
            return
        try:
            running, queued, _ = map(int, os.pread(self._schedstat, 64, 0).split())
        except (OSError, ValueError):
            self._schedstat = None  # the program has closed it, so the number is no longer ours
            return
        if self._last and running:  # a kernel that doesn't count gives zeros
            self._rows.append((end_ns, running - self._last[0], queued - self._last[1]))
        self._last = running, queued

    def close(self) -> None:
        if self._schedstat is not None:
            with contextlib.suppress(OSError):
                os.close(self._schedstat)
        self._schedstat = self._last = None
