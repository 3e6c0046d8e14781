"""When each device finished each step. It needs no tracer, and never waits inside the loop."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from torchblame.record.device import graphs
from torchblame.record.device.devices import gpus_in_use
from torchblame.record.device.markers import (
    LEAST_PATIENCE_NS,
    record_anchor,
    record_marker,
    release_marker,
    wait_while_moving,
)
from torchblame.record.hooking.shield import pass_on

Row = tuple[int, int, int]

_MOST_MARKERS = 4096
_MOST_PATIENCE_NS = 30 * 10**9
_ANCHOR_EVERY_NS, _ANCHOR_LASTS_NS = 10**9, 20 * 10**9
# The two clocks drift by less than this. A faster correction would show as a slow step.
_MOST_CORRECTION = 0.001


@dataclass(slots=True)
class Marker:
    device: int
    event: Any
    recorded_ns: int
    unreached_ns: int  # when the device was last known to be short of it
    done_ns: int | None = None
    step_end_ns: int | None = None  # once it is known to end a step


class Timeline:
    """One device's markers, put on the host's clock. Events give only the time between two.

    That is measured from an anchor, whose time is known. With none, it is measured from marker to
    marker: each was reached after it was last seen pending, and before it was first seen done.
    """

    def __init__(
        self,
        device: int,
        clock: Callable[[], int] = perf_counter_ns,
        release: Callable[[int, Any], None] = release_marker,
    ) -> None:
        self.pending: deque[Marker] = deque()
        self.last_gap_ns = 0
        self.anchor_due_ns = 0
        self._device = device
        self._clock = clock
        self._release = release
        self._anchor: tuple[Any, int] | None = None
        self._last: Marker | None = None

    def set_anchor(self, event: Any, time_ns: int) -> None:
        spent, self._anchor = self._anchor, (event, time_ns)
        if spent:
            self._release(self._device, spent[0])

    def take_reached(self) -> list[Marker]:
        """With their `done_ns`."""
        reached = []
        while self.pending:
            marker, asked_ns = self.pending[0], self._clock()
            if not marker.event.query():
                marker.unreached_ns = asked_ns
                break
            marker.done_ns = max(self._time_of(marker), marker.recorded_ns)
            spent, self._last = self._last, self.pending.popleft()
            if spent:
                self.last_gap_ns = marker.done_ns - (spent.done_ns or 0)
                self._release(self._device, spent.event)
            reached.append(marker)
        return reached

    def _time_of(self, marker: Marker) -> int:
        if self._anchor and marker.recorded_ns - self._anchor[1] < _ANCHOR_LASTS_NS:
            return self._anchor[1] + _between(self._anchor[0], marker.event)
        if self._last is None:
            return marker.unreached_ns
        gap_ns = _between(self._last.event, marker.event)
        done_ns = (self._last.done_ns or 0) + gap_ns
        error_ns = min(max(done_ns, marker.unreached_ns), self._clock()) - done_ns
        limit_ns = int(gap_ns * _MOST_CORRECTION)
        return done_ns + min(max(error_ns, -limit_ns), limit_ns)


def _between(first: Any, second: Any) -> int:
    milliseconds: float = first.elapsed_time(second)
    return round(milliseconds * 1e6)


class Pace:
    def __init__(self, add_row: Callable[[Row], None]) -> None:
        self._add_row = add_row
        self._timelines: dict[int, Timeline] = {}
        self._moments: deque[tuple[int, list[Marker]]] = deque(maxlen=_MOST_MARKERS)
        self._faulted = False

    def mark(self, moment_ns: int) -> None:
        """At each moment that may turn out to be a step's end."""
        markers: list[Marker] = []
        self._moments.append((moment_ns, markers))
        self._ask_devices(lambda: self._record(markers))

    def end_step(self, end_ns: int) -> None:
        moments = self._moments
        if not moments or moments[-1][0] < end_ns:
            self.mark(end_ns)
        while moments and moments[0][0] <= end_ns:
            moment_ns, markers = moments.popleft()
            for marker in markers if moment_ns == end_ns else ():
                marker.step_end_ns = end_ns
                self._write(marker)
        self._ask_devices(self._read)

    def finish(self) -> bool:
        """Wait for the steps that are still queued. Returns False if a device is stuck."""
        return wait_while_moving(self._count_pending, self.patience_ns)

    def patience_ns(self) -> int:
        """How long a healthy device may take to end its next step."""
        gap_ns = max((timeline.last_gap_ns for timeline in self._timelines.values()), default=0)
        return min(max(3 * gap_ns, LEAST_PATIENCE_NS), _MOST_PATIENCE_NS)

    def _count_pending(self) -> int:
        if not self._ask_devices(self._read):
            return 0
        return sum(len(timeline.pending) for timeline in self._timelines.values())

    def _ask_devices(self, work: Callable[[], None]) -> bool:
        with graphs.no_new_capture:
            if self._faulted or graphs.is_capturing():
                return False
            try:
                work()
            except RuntimeError as error:  # a kernel has failed, as the program will find
                pass_on(error)
                self._faulted = True
            return not self._faulted

    def _record(self, markers: list[Marker]) -> None:
        for device in gpus_in_use():
            if device not in self._timelines:
                self._timelines[device] = Timeline(device)
            timeline = self._timelines[device]
            if len(timeline.pending) < _MOST_MARKERS:
                now_ns = perf_counter_ns()
                markers.append(Marker(device, record_marker(device), now_ns, now_ns))
                timeline.pending.append(markers[-1])
                if now_ns >= timeline.anchor_due_ns:
                    timeline.anchor_due_ns = now_ns + _ANCHOR_EVERY_NS
                    if anchor := record_anchor(device):
                        timeline.set_anchor(*anchor)

    def _read(self) -> None:
        for timeline in self._timelines.values():
            for marker in timeline.take_reached():
                self._write(marker)

    def _write(self, marker: Marker) -> None:
        if marker.step_end_ns is not None and marker.done_ns is not None:
            self._add_row((marker.step_end_ns, marker.device, marker.done_ns))
