"""The cheap memory figures that every step gets, recorded or not."""

import mmap
from collections.abc import MutableSequence

import torch

from torchblame.record.observers.protocols import Observer
from torchblame.record.program.proc_file import ProcFile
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
        self._statm = ProcFile("/proc/self/statm")

    def read(self, now_ns: int) -> None:
        """At each moment that may turn out to be a step's end."""
        self._read_into(self._readings, now_ns)

    def end_step(self, end_ns: int) -> None:
        readings = self._readings
        if not readings:
            self._read_into(self._rows, end_ns)
            return
        if len(readings) == 1 and readings[0][0] == end_ns:
            self._rows.append(readings.pop())
            return
        self._readings = [reading for reading in readings if reading[0] > end_ns]
        within = [reading for reading in readings if reading[0] <= end_ns]
        for device, last in {reading[1]: reading for reading in within}.items():
            highest = max((r for r in within if r[1] == device), key=lambda r: r[3])
            self._rows.append((end_ns, device, last[2], highest[3], highest[4], last[5]))

    def close(self) -> None:
        self._statm.close()

    def _read_into(self, readings: MutableSequence[_Reading], now_ns: int) -> None:
        live, peak, stack = self._observer.memory_level() or (NONE, NONE, NONE)
        pages = self._statm.first_two()
        resident = pages[1] * mmap.PAGESIZE if pages else NONE
        readings.append((now_ns, self._cpu, live, peak, stack, resident))
        if torch.cuda.is_initialized():
            self._read_cuda(readings, now_ns)

    def _read_cuda(self, readings: MutableSequence[_Reading], now_ns: int) -> None:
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
        readings.append((now_ns, device, allocated["current"], peak, NONE, reserved["current"]))
