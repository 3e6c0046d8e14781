"""The cheap memory figures that every step gets, recorded or not."""

import mmap
from collections.abc import Callable, MutableSequence

import torch

from torchblame.record.device import graphs
from torchblame.record.device.devices import gpus_in_use
from torchblame.record.hooking.shield import pass_on, suppress
from torchblame.record.parts import Part, PartContext, Step
from torchblame.record.program.proc_file import ProcFile
from torchblame.store.schema import NONE

# time, device, live, peak, the peak's stack, reserved
_Reading = tuple[int, int, int, int, int, int]

# Autograd numbers the nodes that this thread builds.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def bytes_on_gpus() -> int:
    if graphs.is_capturing_through_torch():
        return 0
    with suppress(RuntimeError):  # a pluggable allocator keeps no totals
        totals = map(torch._C._cuda_memoryStats, gpus_in_use()) if gpus_in_use() else ()
        return sum(each["allocated_bytes"]["all"]["current"] for each in totals)
    return 0


class StepMemory(Part):
    def __init__(self, context: PartContext) -> None:
        self._observer = context.observer
        self._rows = context.rows["step_memory"]
        self._cpu = context.observer.name("cpu")
        self._readings: list[_Reading] = []
        self._cuda_peaks: dict[int, int] = {}
        self._cuda_has_totals = True
        self._request_window = context.request_window
        self._live = self._most_live = 0  # on the CPU
        self._statm = ProcFile("/proc/self/statm")
        for index in gpus_in_use():  # a peak from before `profile()` is not this run's
            self._cuda_levels(index)

    def window_opened(self) -> None:
        """Small blocks are seen only in windows, so those stay close while tensors pile up."""
        if self._live > (self._most_live or self._live):
            self._request_window(0)
        self._most_live = max(self._most_live, self._live)

    def step_may_end(self, now_ns: int) -> None:
        self._read_into(self._readings, now_ns)

    def step_ended(self, step: Step) -> None:
        end_ns = step.end_ns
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

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        """A last evaluation, after the last step, may set a GPU's peak."""
        if not gpus_in_use():
            return
        self._read_into(self._readings, end_ns)
        # Each new peak is read only once, perhaps at a moment that ended no step.
        peaks = [row for row in self._readings if row[1] != self._cpu and row[3] != NONE]
        self._rows += {row[1]: row for row in sorted(peaks, key=lambda row: row[3])}.values()

    def close(self) -> None:
        self._statm.close()

    def _read_into(self, readings: MutableSequence[_Reading], now_ns: int) -> None:
        live, peak, stack = self._observer.memory_level() or (NONE, NONE, NONE)
        self._live = live
        pages = self._statm.first_three()
        resident = pages[1] * mmap.PAGESIZE if pages else NONE
        readings.append((now_ns, self._cpu, live, peak, stack, resident))
        for index in gpus_in_use():
            live, peak, reserved = self._cuda_levels(index)
            device = self._observer.name(f"cuda:{index}")
            readings.append((now_ns, device, live, peak, NONE, reserved))

    def _cuda_levels(self, index: int) -> tuple[int, int, int]:
        # Under cudaMallocAsync the totals come from the driver, which a capture forbids.
        if not self._cuda_has_totals or graphs.is_capturing_through_torch():
            return NONE, NONE, NONE
        try:
            totals = torch._C._cuda_memoryStats(index)
        except RuntimeError as error:  # a pluggable allocator keeps none
            pass_on(error)
            self._cuda_has_totals = False
            return NONE, NONE, NONE
        allocated, reserved = totals["allocated_bytes"]["all"], totals["reserved_bytes"]["all"]
        # Resetting the peak would change what the program reads, so only a new one is known.
        is_new = allocated["peak"] != self._cuda_peaks.get(index)
        self._cuda_peaks[index] = allocated["peak"]
        return allocated["current"], allocated["peak"] if is_new else NONE, reserved["current"]
