"""How long the loop's thread ran in each step, and how long it stood in line for a core."""

from torchblame.record.program.proc_file import ProcFile
from torchblame.record.rows import Rows


class CpuLevels:
    """From Linux's scheduler. Elsewhere there are no rows."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows["step_cpu"]
        self._thread: int | None = None
        self._schedstat: ProcFile | None = None
        self._last: tuple[int, int] | None = None

    def end_step(self, thread: int, end_ns: int) -> None:
        if thread != self._thread or not self._schedstat:
            self.close()
            self._thread = thread
            self._schedstat = ProcFile(f"/proc/self/task/{thread}/schedstat")
        last = self._last
        self._last = now = self._schedstat.first_two()  # running, queued
        if last and now and now[0]:  # a kernel that doesn't count gives zeros
            self._rows.append((end_ns, now[0] - last[0], now[1] - last[1]))

    def close(self) -> None:
        if self._schedstat:
            self._schedstat.close()
        self._schedstat = self._last = None
