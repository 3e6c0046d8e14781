"""Events on the devices' streams, which tell how far each has got without waiting for it."""

import ctypes
import functools
import time
from collections import defaultdict
from collections.abc import Callable

import torch

from torchblame.record.device import graphs
from torchblame.record.device.devices import gpus_in_use
from torchblame.record.hooking.shield import pass_on

_POLL_S = 0.0005
_ANCHOR_TRIES, _ANCHOR_WIDTH_NS = 3, 100_000
LEAST_PATIENCE_NS = 2 * 10**9

_spare_events: dict[int, list[torch.cuda.Event]] = defaultdict(list)  # by device


def record_marker(device: int, stream: torch.cuda.Stream | None = None) -> torch.cuda.Event:
    """Usually on the current stream. Call it under `graphs.no_new_capture`, outside captures."""
    if _spare_events[device]:
        event = _spare_events[device].pop()
    else:
        event = torch.cuda.Event(enable_timing=True)
        # Never destroyed: in a forked child, such as a DataLoader's worker, that would abort.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
    event.record(torch.cuda.current_stream(device) if stream is None else stream)
    return event


def release_marker(device: int, event: torch.cuda.Event) -> None:
    _spare_events[device].append(event)


def record_anchor(device: int) -> tuple[torch.cuda.Event, int] | None:
    """An event that the device has reached at once, and when that was on the host's clock.

    There may be none, since streams can share one hardware queue.
    """
    stream = torch.cuda.current_stream(device)
    if not stream.query():
        stream = _side_stream(device)
    for _ in range(_ANCHOR_TRIES):
        before_ns = time.perf_counter_ns()
        event, reached = record_marker(device, stream), False
        while not reached and time.perf_counter_ns() - before_ns < _ANCHOR_WIDTH_NS:
            reached = event.query()
        after_ns = time.perf_counter_ns()
        if reached and after_ns - before_ns < _ANCHOR_WIDTH_NS:
            return event, (before_ns + after_ns) // 2
        release_marker(device, event)
    return None


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def wait_while_moving(left: Callable[[], int], patience_ns: Callable[[], int]) -> bool:
    """Until nothing is left, or nothing has ended for a while. Returns whether nothing is left.

    A synchronisation would wait for ever behind a collective that another rank never joins.
    """
    fewest, moved_ns = left(), time.perf_counter_ns()
    while fewest and time.perf_counter_ns() - moved_ns < patience_ns():
        time.sleep(_POLL_S)
        if (count := left()) < fewest:
            fewest, moved_ns = count, time.perf_counter_ns()
    return not fewest


class Fence:
    """Behind all that this thread has given the devices so far, or once a capture has ended."""

    def __init__(self) -> None:
        self._events: dict[int, torch.cuda.Event] | None = None
        self.devices_short_of_it()

    def devices_short_of_it(self) -> int:
        with graphs.no_new_capture:
            if graphs.is_capturing():
                return 1
            try:
                if self._events is None:
                    self._events = {device: record_marker(device) for device in gpus_in_use()}
                for device in [device for device, event in self._events.items() if event.query()]:
                    release_marker(device, self._events.pop(device))
            except RuntimeError as error:  # a kernel has failed, as the program will find
                pass_on(error)
                self._events = {}
            return len(self._events)

    def release(self) -> None:
        while self._events:
            release_marker(*self._events.popitem())
