"""The native recorder's side of the GPU: it keeps the profiler slot for the allocator's reports,
and so sets Kineto aside while that traces the device."""

import os
from array import array
from collections.abc import Callable
from time import perf_counter_ns

from torchblame.record.device import graphs
from torchblame.record.device.kernels import KernelCollector, start_device_only
from torchblame.record.device.kineto import control
from torchblame.record.device.kineto.clock import Clock, wall_anchor
from torchblame.record.device.kineto.columns import Columns
from torchblame.record.device.kineto.rivals import Rivals
from torchblame.record.device.launch_sites import launch_sites
from torchblame.record.hooking.shield import pass_on
from torchblame.record.observers.native import core
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings


class Gpu:
    def __init__(self, settings: Settings, rows: Rows, name: Callable[[str], int]) -> None:
        self.columns = Columns()
        self._settings = settings
        self._rows = rows
        self._pid = os.getpid()
        self._kernels = KernelCollector(
            settings,
            rows,
            name,
            self.columns,
            self._stop_kineto,
            stops_from_any_thread=True,
            on_new_thread=self._watch_new_thread,
        )
        self._anchor = wall_anchor()  # of the running collection's start
        self._interrupted_ns: int | None = None
        self._rivals = Rivals(self._make_way)

    def start(self, collect: bool) -> bool:
        if self._settings.nvtx:
            core.start_nvtx()
        if self._rivals.active or control.slot_is_taken():
            self._note_rival()
            return False
        kernels = self._kernels
        if collect:
            kernels.open_window()
            if not kernels.running and kernels.can_begin():
                self._with_empty_slot(lambda: kernels.begin(self._start_kineto))
            if kernels.running:
                core.watch_c_calls()
        if self._settings.memory:
            core.follow_device_memory()
        return collect and kernels.running

    def stop(self) -> None:
        core.unfollow_device_memory()
        core.unwatch_c_calls()
        self._kernels.close_window()

    def end_step(self, more_to_come: bool) -> bool:
        """Whether all activity so far has been handed over."""
        kernels = self._kernels
        if kernels.running and more_to_come and kernels.is_full() and not graphs.is_capturing():
            kernels.wait()
            kernels.stop_now()
        return not kernels.running

    def covers(self, start_ns: int, end_ns: int) -> bool:
        return not (self._interrupted_ns and start_ns <= self._interrupted_ns <= end_ns)

    def captured_bytes(self) -> int:
        return self._kernels.captured_bytes()

    def close(self) -> None:
        self._rivals.remove()
        core.unwatch_c_calls()
        core.unfollow_device_memory()
        if os.getpid() == self._pid:
            self._kernels.stop_soon()
        else:
            self._kernels.end()

    def _start_kineto(self) -> None:
        start_device_only()
        core.set_kineto_aside()
        self._anchor = wall_anchor()
        core.take_c_calls()  # those of a collection that was cut short

    def _stop_kineto(self) -> None:
        with graphs.no_new_capture:
            if self._kernels.running:
                self._with_empty_slot(self._read_kineto)

    def _read_kineto(self) -> None:
        core.put_kineto_back()
        clock = Clock(self._anchor, wall_anchor())
        events = control.stop_kineto().events()
        handles, ids = (array("q", column) for column in core.thread_handles())
        for handle, thread in zip(handles, ids, strict=True):
            self._kernels.threads.meet(handle, thread)
        core.unwatch_c_calls()
        launches = self._kernels.end(events, clock).launches
        calls = zip(*(array("q", column) for column in core.take_c_calls()), strict=True)
        self.columns.add_rows("launch_sites", launch_sites(launches, calls))

    def _watch_new_thread(self) -> None:
        if not self._kernels.is_late:
            core.watch_c_calls()

    def _with_empty_slot(self, work: Callable[[], object]) -> None:
        """If `work` is cut short, Kineto is stopped wherever it had got to."""
        try:
            core.unfollow_device_memory()
            work()
        except BaseException as error:
            self._interrupted_ns = perf_counter_ns()
            self._kernels.end()
            core.put_kineto_back()
            if control.slot_is_taken():
                control.stop_kineto()
            pass_on(error)
            self._kernels.give_up(error)

    def _make_way(self) -> None:
        if self._kernels.running and not self._kernels.is_late:
            self._interrupted_ns = perf_counter_ns()
            self._kernels.forbid()
            self._note_rival()
        self.stop()
        self._kernels.wait()
        self._kernels.stop_now()

    def _note_rival(self) -> None:
        self._rows.warn(
            "other-profiler",
            "the program runs torch.profiler, which has the GPU's kernels and allocations to "
            "itself, so from then on this profile lacks some or all of them. Turn it off for them.",
        )
