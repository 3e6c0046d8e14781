"""What the native recorder adds where there is a GPU: its activity, its memory and NVTX."""

import os
from array import array
from time import perf_counter_ns
from typing import Any

from torch._C._profiler import ProfilerActivity, ProfilerState

from torchblame.record.device.kineto import control, device
from torchblame.record.device.kineto.clock import Clock, wall_anchor
from torchblame.record.device.kineto.columns import Columns
from torchblame.record.device.kineto.rivals import Rivals
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings

# CUPTI's buffers are bounded, so a window that goes on is taken in pieces, between steps.
_PIECE_NS = 10 * 10**9


class Gpu:
    def __init__(self, native: Any, settings: Settings, rows: Rows) -> None:
        self.columns = Columns()
        self._native = native
        self._settings = settings
        self._rows = rows
        self._pid = os.getpid()
        # Nsight needs CUPTI for itself.
        self._may_collect = settings.device and not settings.nvtx
        self._began: tuple[int, int] | None = None  # the wall anchor of the running collection
        self._interrupted_ns: int | None = None
        self._threads: dict[int, int] = {}
        self._rivals = Rivals(self._make_way)

    def start(self, collect: bool) -> bool:
        if self._settings.nvtx:
            self._native.start_nvtx()
        if self._rivals.active or control.slot_is_taken():
            self._note_rival()
            return False
        if collect and not self._began:
            self._begin()
        elif not collect:
            self.finish()
        if self._settings.memory:
            self._native.take_slot()
        return collect and self._began is not None

    def stop(self) -> None:
        self._native.leave_slot()
        self.finish()

    def end_step(self, more_to_come: bool) -> bool:
        """Whether all activity so far has been handed over."""
        if self._began:
            self._meet_threads()
            if more_to_come and perf_counter_ns() - self._began[1] > _PIECE_NS:
                self.finish()
        return self._began is None

    def covers(self, start_ns: int, end_ns: int) -> bool:
        return not (self._interrupted_ns and start_ns <= self._interrupted_ns <= end_ns)

    def finish(self) -> None:
        if not self._began or device.is_capturing_graph():
            return
        began, self._began = self._began, None
        try:
            device.wait_for_kernels()
            self._native.leave_slot()
            self._native.return_kineto()
            clock = Clock(began, wall_anchor())
            events = control.stop_kineto().events()
            self._meet_threads()
            found = device.device_rows(events, self._name, clock, self._threads)
        except Exception as error:
            self._give_up(error)
            return
        self.columns.add_rows("launches", found.launches)
        self.columns.add_rows("kernels", found.kernels)

    def close(self) -> None:
        self._rivals.remove()
        self._native.leave_slot()
        if os.getpid() == self._pid:
            self.finish()

    def _begin(self) -> None:
        if not self._may_collect or not device.gpu_in_use() or device.is_capturing_graph():
            return
        try:
            device.prepare_device_collection()
            self._native.leave_slot()
            control.start_kineto(control.configure(ProfilerState.KINETO), {ProfilerActivity.CUDA})
            self._native.lift_kineto()
        except Exception as error:
            self._give_up(error)
        else:
            self._began = wall_anchor()

    def _give_up(self, error: Exception) -> None:
        self._may_collect = False
        device.note_device_failure(self._rows, error)

    def _make_way(self) -> None:
        if self._began:
            self._interrupted_ns = perf_counter_ns()
            self._may_collect = False
            self._note_rival()
        self.stop()

    def _note_rival(self) -> None:
        self._rows.warn(
            "other-profiler",
            "the program runs torch.profiler, which has the GPU's kernels and allocations to "
            "itself, so from then on this profile lacks some or all of them. Turn it off for them.",
        )

    def _meet_threads(self) -> None:
        handles, ids = (array("q", column) for column in self._native.thread_handles())
        self._threads.update(zip(handles, ids, strict=True))

    def _name(self, text: str) -> int:
        return int(self._native.name(text.encode("utf-8", "backslashreplace")))
