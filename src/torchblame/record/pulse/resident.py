"""The resident size of the process and of its DataLoader workers, through the run."""

import mmap
from collections.abc import MutableSequence
from pathlib import Path
from typing import Any

from torchblame.record.hooking.shield import suppress
from torchblame.store.heartbeat import worker_pids

_LEAST_GAP_NS, _GAP_SHARE_OF_RUN = 10**9, 0.01


def resident_bytes(pid: int | str = "self") -> int | None:
    """None where the system doesn't say, and for a process that has ended."""
    with suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as sizes:
        return int(sizes.read(64).split()[1]) * mmap.PAGESIZE or None
    return None


class ResidentLog:
    """Makes the rows of `resident`, which grow further apart."""

    def __init__(self, rows: MutableSequence[tuple[Any, ...]], folder: Path, start_ns: int) -> None:
        self._rows = rows
        self._folder = folder
        self._start_ns = start_ns
        self._due_ns = self._highest = 0

    def add(self, now_ns: int, size: int, last: bool = False) -> None:
        self._highest = max(self._highest, size)
        if now_ns >= self._due_ns or last:
            workers = list(filter(None, map(resident_bytes, worker_pids(self._folder))))
            self._rows.append((now_ns, size, self._highest, len(workers), sum(workers)))
            gap_ns = max(_LEAST_GAP_NS, int((now_ns - self._start_ns) * _GAP_SHARE_OF_RUN))
            self._due_ns, self._highest = now_ns + gap_ns, 0
