"""The cheap memory figures that every step gets, recorded or not."""

import contextlib
import os

import torch

from torchblame.record.observer import Observer
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE

# time, device, live, peak, the peak's stack, reserved
_Reading = tuple[int, int, int, int, int, int]


class MemoryLevels:
    def __init__(self, observer: Observer, rows: Rows) -> None:
        self._observer = observer
        self._rows = rows["step_memory"]
        self._cpu = observer.name("cpu")
        self._readings: list[_Reading] = []
        self._cuda_peaks: dict[int, int] = {}
        self._statm: int | None = None
        self._page_bytes = 0
        with contextlib.suppress(OSError, AttributeError):
            self._page_bytes = os.sysconf("SC_PAGE_SIZE")
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def read(self, now_ns: int) -> None:
        """At each moment that may turn out to be a step's end."""
        level = self._observer.memory_level() or (NONE, NONE, NONE)
        self._readings.append((now_ns, self._cpu, *level, self._resident_bytes()))
        if torch.cuda.is_initialized():
            self._read_cuda(now_ns)

    def end_step(self, end_ns: int) -> None:
        readings = self._readings
        if not readings:
            self.read(end_ns)
        if len(readings) == 1 and readings[0][0] == end_ns:
            self._rows.append(readings.pop())
            return
        self._readings = [reading for reading in readings if reading[0] > end_ns]
        within = [reading for reading in readings if reading[0] <= end_ns]
        for device, last in {reading[1]: reading for reading in within}.items():
            highest = max((r for r in within if r[1] == device), key=lambda r: r[3])
            self._rows.append((end_ns, device, last[2], highest[3], highest[4], last[5]))

    def close(self) -> None:
        if self._statm is not None:
            with contextlib.suppress(OSError):
                os.close(self._statm)
            self._statm = None

    def _resident_bytes(self) -> int:
        if self._statm is None:
            return NONE
        try:
            return int(os.pread(self._statm, 64, 0).split(None, 2)[1]) * self._page_bytes
        except (OSError, ValueError, IndexError):
            self._statm = None  # the program has closed it, so the number is no longer ours
            return NONE

    def _read_cuda(self, now_ns: int) -> None:
        index = torch.cuda.current_device()
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        if "allocated_bytes" not in stats:  # a custom allocator
            return
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        # Resetting the peak would change what the program reads, so only a new one is known.
        is_new = allocated["peak"] != self._cuda_peaks.get(index)
        self._cuda_peaks[index] = allocated["peak"]
        peak = allocated["peak"] if is_new else NONE
        device = self._observer.name(f"cuda:{index}")
        self._readings.append(
            (now_ns, device, allocated["current"], peak, NONE, reserved["current"])
        )
