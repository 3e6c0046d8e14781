"""Events on the devices' streams, which tell how far each has got without waiting for it."""

import time
from collections.abc import Callable

import torch

from torchblame.record.device import graphs
from torchblame.record.device.devices import gpus_in_use
from torchblame.record.hooking.shield import pass_on

_POLL_S = 0.0005
LEAST_PATIENCE_NS = 2 * 10**9


def record_marker(device: int, spare: torch.cuda.Event | None = None) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True) if spare is None else spare
    event.record(torch.cuda.current_stream(device))
    return event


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
        self._events: list[torch.cuda.Event] | None = None
        self.devices_short_of_it()

    def devices_short_of_it(self) -> int:
        with graphs.no_new_capture:
            if graphs.is_capturing():
                return 1
            try:
                if self._events is None:
                    self._events = [record_marker(device) for device in gpus_in_use()]
                self._events = [event for event in self._events if not event.query()]
            except RuntimeError as error:  # a kernel has failed, as the program will find
                pass_on(error)
                self._events = []
            return len(self._events)
