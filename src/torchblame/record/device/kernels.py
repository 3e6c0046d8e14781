"""Collects what the devices run in each window, for both recorders. It never synchronises.

The host may be far ahead, and Kineto drops work that has not ended when it stops. So a collection
runs on past its window, until the devices have passed a fence that was set at the window's end.
"""

import bisect
import functools
import os
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from typing import Any, TypeVar

import torch
from torch._C._profiler import ProfilerActivity, ProfilerState

from torchblame.record.device import graphs
from torchblame.record.device.devices import gpus_in_use
from torchblame.record.device.kineto import control
from torchblame.record.device.kineto.activity import Activity, is_launch, read_activity
from torchblame.record.device.kineto.clock import Clock
from torchblame.record.device.kineto.columns import Columns
from torchblame.record.device.kineto.thread_ids import ThreadIds
from torchblame.record.device.markers import LEAST_PATIENCE_NS, Fence, wait_while_moving
from torchblame.record.hooking.shield import pass_on
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings

T = TypeVar("T")

# CUPTI's buffers are bounded, so a window that goes on is taken in pieces, between steps.
_PIECE_NS, _PIECE_LAUNCHES = 10 * 10**9, 100_000
# Against the limit on one step's events, which this puts at about 400,000 replayed launches.
_BYTES_A_LAUNCH = 256
# After a window that no further step follows, or with a device that is stuck.
_LATEST_NS = 20 * 10**9

_running: list["KernelCollector"] = []  # a process has one Kineto


def running_collector() -> "KernelCollector | None":
    return next(iter(_running), None)


class KernelCollector:
    """The recorder starts and stops Kineto, since the portable one has other uses for it."""

    def __init__(
        self,
        settings: Settings,
        rows: Rows,
        name: Callable[[str], int],
        columns: Columns,
        stop: Callable[[], None],
        stops_from_any_thread: bool = False,
        on_new_thread: Callable[[], None] = lambda: None,
    ) -> None:
        """`stop` is called once nothing more is awaited. It stops Kineto and calls `end`."""
        self.threads = ThreadIds(on_new_thread)
        self.patience_ns: Callable[[], int] = lambda: LEAST_PATIENCE_NS
        self._rows = rows
        self._name = name
        self._columns = columns
        self._stop = stop
        self._stops_from_any_thread = stops_from_any_thread
        self._awaits_devices = True
        self._allowed = settings.device and not settings.nvtx  # Nsight needs CUPTI for itself
        self._edges: list[int] = []  # the starts and ends of the running collection's windows
        self._fence: Fence | None = None
        self._replayed = self._replayed_before = 0

    @property
    def running(self) -> bool:
        return bool(self._edges)

    @property
    def is_late(self) -> bool:
        """Its last window has ended."""
        return self._fence is not None

    def can_begin(self) -> bool:
        return self._allowed and bool(gpus_in_use()) and not graphs.is_capturing()

    def begin(self, start_kineto: Callable[[], T]) -> T | None:
        """With this thread's profiler slot empty. Returns None if the device can't be traced."""
        try:
            if refusal := _refusal():
                self.give_up(refusal)
                return None
            started = start_kineto()
        except RuntimeError as error:
            pass_on(error)
            self.give_up(error)
            return None
        self._edges, self._replayed_before = [perf_counter_ns()], self._replayed
        self._awaits_devices = True
        self.threads.follow()
        _running[:] = [self]
        return started

    def open_window(self) -> None:
        with graphs.no_new_capture:
            if self._fence:
                self._fence.release()
                self._fence, self._awaits_devices = None, True
                self._edges.append(perf_counter_ns())

    def close_window(self) -> None:
        with graphs.no_new_capture:
            if self.running and not self._fence:
                now_ns, self._fence = perf_counter_ns(), Fence()
                self._edges.append(now_ns)

    def is_in_window(self, time_ns: int) -> bool:
        return bool(bisect.bisect(self._edges, time_ns) % 2)

    def may_stop(self) -> bool:
        overdue = self.is_late and perf_counter_ns() - self._edges[-1] > _LATEST_NS
        return overdue or not self._awaits_devices

    def is_full(self) -> bool:
        replayed = self._replayed - self._replayed_before
        return replayed > _PIECE_LAUNCHES or perf_counter_ns() - self._edges[0] > _PIECE_NS

    def wait(self) -> None:
        """End the window, and give the devices a bounded time to get there."""
        self.close_window()
        if self._fence and not self.may_stop() and not graphs.is_capturing():
            wait_while_moving(self._fence.devices_short_of_it, self.patience_ns)
        self._awaits_devices = False

    def stop_if_drained(self) -> None:
        """Between two steps."""
        if (fence := self._fence) and not fence.devices_short_of_it():
            self.stop_now()

    def stop_now(self) -> None:
        """On the loop's thread. Work that has not ended is lost."""
        self._awaits_devices = False
        self._stop()

    def stop_soon(self, only_if_overdue: bool = False) -> None:
        """From any thread."""
        with graphs.no_new_capture:
            if self.running and (self.may_stop() or not only_if_overdue):
                self._awaits_devices = False
                if self._stops_from_any_thread and not graphs.is_capturing_through_torch():
                    self._stop()

    def end(self, events: Iterable[Any] = (), clock: Clock | None = None) -> Activity:
        """Kineto has stopped and given `events`, or it has been taken from us."""
        try:
            if clock is None:
                return Activity([], [], [])
            found = read_activity(events, self._name, clock, self.threads, self.is_in_window)
            for table, rows in found._asdict().items():
                self._columns.add_rows(table, rows)
            return found
        finally:
            _running.clear()
            self.threads.unfollow()
            if self._fence:
                self._fence.release()
            self._edges, self._fence = [], None
            # The program has asked for CUPTI to be detached, and attaching it again can crash.
            self._allowed &= os.environ.get("TEARDOWN_CUPTI") != "1"

    def note_replay(self, launches: int) -> None:
        if self.running:
            self._replayed += launches

    def captured_bytes(self) -> int:
        """For graphs' launches, which come with no operators that would count for them."""
        return self._replayed * _BYTES_A_LAUNCH

    def forbid(self) -> None:
        self._allowed = False

    def give_up(self, cause: object) -> None:
        self.forbid()
        self._rows.warn(
            "device-failed",
            f"the GPU's kernels could not be collected ({cause}), so this profile has its pace "
            "but not what it ran. --no-device stops the attempt.",
        )


def start_device_only() -> None:
    config = control.configure(ProfilerState.KINETO, device=True)
    control.start_kineto(config, {ProfilerActivity.CUDA})


@functools.cache
def _refusal() -> str | None:
    """Kineto says nothing when its tracer is refused, so a short trace is tried first."""
    if ProfilerActivity.CUDA not in control.autograd._supported_activities():
        return "this build of torch cannot trace the device"
    if os.environ.get("TEARDOWN_CUPTI") == "1":
        return None
    # CUPTI stays attached, with nothing enabled between windows. Kineto detaches it on a thread
    # of its own, which can deadlock against the program's, and attaching it again crashes graphs.
    os.putenv("TEARDOWN_CUPTI", "0")
    start_device_only()
    try:
        torch.cuda.current_stream(gpus_in_use()[0]).query()
    finally:
        events = control.stop_kineto().events()
    if any(map(is_launch, events)):
        return None
    return "its tracer was refused: another tool may hold it, or this user may lack the privilege"
