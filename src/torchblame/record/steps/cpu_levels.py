"""How long the loop's thread ran in each step, and how long it stood in line for a core."""

import threading

from torchblame.record.parts import Part, PartContext, Step
from torchblame.record.program.proc_file import ProcFile


class CpuLevels(Part):
    """From Linux's scheduler. Elsewhere there are no rows."""

    def __init__(self, context: PartContext) -> None:
        self._rows = context.rows["step_cpu"]
        self._schedstat = _schedstat_of(threading.get_native_id())
        self._last: tuple[int, int] | None = None

    def loop_moved(self, thread: int) -> None:
        former, self._schedstat, self._last = self._schedstat, _schedstat_of(thread), None
        former.close()

    def step_ended(self, step: Step) -> None:
        last = self._last
        self._last = now = self._schedstat.first_two()  # running, queued
        if last and now and now[0]:  # a kernel that doesn't count gives zeros
            self._rows.append((step.end_ns, now[0] - last[0], now[1] - last[1]))

    def close(self) -> None:
        self._schedstat.close()


def _schedstat_of(thread: int) -> ProcFile:
    return ProcFile(f"/proc/self/task/{thread}/schedstat")
