"""When each device finished each step. It needs no tracer, and never waits inside the loop."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from torchblame.record.device import graphs
from torchblame.record.device.devices import gpus_in_use
from torchblame.record.device.markers import LEAST_PATIENCE_NS, record_marker, wait_while_moving
from torchblame.record.hooking.shield import pass_on

Row = tuple[int, int, int]

_MOST_MARKERS = 4096
_MOST_PATIENCE_NS = 30 * 10**9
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
    """One device's markers. Events give only the time between two, so the host's clock is fitted:
    a marker was reached after it was last seen pending, and before it was first seen done."""

    def __init__(self, clock: Callable[[], int] = perf_counter_ns) -> None:
        self.pending: deque[Marker] = deque()
        self.spare_events: list[Any] = []
        self.last_gap_ns = 0
        self._clock = clock
        self._last: Marker | None = None

    def take_reached(self) -> list[Marker]:
        """With their `done_ns`."""
        reached, gaps = [], []
        previous = self._last
        while self.pending:
            marker, asked_ns = self.pending[0], self._clock()
            if not marker.event.query():
                marker.unreached_ns = asked_ns
                break
            gaps.append(round(previous.event.elapsed_time(marker.event) * 1e6) if previous else 0)
            reached.append(previous := self.pending.popleft())
        if reached:
            self._place(reached, gaps)
        return reached

    def _place(self, reached: list[Marker], gaps: list[int]) -> None:
        seen_ns = self._clock()
        if self._last is None:
            elapsed_ns = done_ns = 0
            for marker, gap_ns in zip(reached, gaps, strict=True):
                elapsed_ns += gap_ns
                done_ns = max(done_ns, marker.unreached_ns - elapsed_ns)
        else:
            done_ns = self._last.done_ns or 0
        for marker, gap_ns in zip(reached, gaps, strict=True):
            done_ns += gap_ns
            error_ns = min(max(done_ns, marker.unreached_ns), seen_ns) - done_ns
            limit_ns = int(gap_ns * _MOST_CORRECTION)
            done_ns = max(done_ns + min(max(error_ns, -limit_ns), limit_ns), marker.recorded_ns)
            if self._last:
                self.spare_events.append(self._last.event)
            marker.done_ns, self._last, self.last_gap_ns = done_ns, marker, gap_ns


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
                self._timelines[device] = Timeline()
            timeline = self._timelines[device]
            if len(timeline.pending) < _MOST_MARKERS:
                now_ns = perf_counter_ns()
                spare = timeline.spare_events.pop() if timeline.spare_events else None
                markers.append(Marker(device, record_marker(device, spare), now_ns, now_ns))
                timeline.pending.append(markers[-1])

    def _read(self) -> None:
        for timeline in self._timelines.values():
            for marker in timeline.take_reached():
                self._write(marker)

    def _write(self, marker: Marker) -> None:
        if marker.step_end_ns is not None and marker.done_ns is not None:
            self._add_row((marker.step_end_ns, marker.device, marker.done_ns))
