"""When to write, and the bounds on what a process may capture."""

from collections.abc import Callable

from torchblame.record.output.sink import Housekeeper, Sink
from torchblame.record.parts import Clock, Part
from torchblame.record.protocols import EventBuffer
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings
from torchblame.record.steps.keeper import StepKeeper
from torchblame.record.workers.link import WorkerLink

_SECOND_NS = 10**9
_SPILL_BYTES = 4 << 20  # a write takes several times its events' memory
_SHORT_WINDOW_BYTES = 8 << 20
# Outside windows, writes grow further apart, so that a month's take little room.
_LEAST_GAP_NS, _GAP_SHARE_OF_RUN = 5 * _SECOND_NS, 0.005
_FILLING_S, _WATCH_S, _REST_S = 0.03, 0.1, 2.6
# While no step has ended, or in one endless step, capture stops here unless all steps are wanted.
_LONGEST_STEP_BYTES = 96 << 20
_LONGEST_STARTUP_NS = 600 * _SECOND_NS


class Upkeep(Part):
    def __init__(
        self,
        settings: Settings,
        sink: Sink,
        observer: EventBuffer,
        rows: Rows,
        steps: StepKeeper,
        workers: WorkerLink,
        clock: Clock,
        tick: Callable[[int], None],
    ) -> None:
        self.worth_writing = False  # whether this process has shown that it deserves a folder
        self._settings = settings
        self._sink = sink
        self._observer = observer
        self._rows = rows
        self._steps = steps
        self._workers = workers
        self._clock = clock
        self._tick = tick
        self._began_ns = self._flushed_ns = clock()
        self._flushed_bytes = self._bytes_before_window = observer.captured_bytes()
        self._step_began = (0, self._flushed_bytes)  # steps closed, and bytes captured, by then
        self._over_limit = False
        self._housekeeper = Housekeeper(observer.ignore_this_thread, self._work)

    def flush_soon(self) -> None:
        self._housekeeper.wake()

    def window_opened(self) -> None:
        self._bytes_before_window = self._observer.captured_bytes()
        self._housekeeper.wake(ask=False)

    def close(self) -> None:
        self._housekeeper.end()

    def _work(self, asked: bool) -> float:
        now_ns, captured = self._clock(), self._observer.captured_bytes()
        self._tick(now_ns)
        observing = self._steps.observing
        # A write slows the loop a little, so a short window is left to end first.
        in_steps = observing and self._steps.closed > 0
        is_short = in_steps and captured - self._bytes_before_window < _SHORT_WINDOW_BYTES
        spill = captured - self._flushed_bytes > _SPILL_BYTES and not is_short
        since_ns = max(self._flushed_ns, self._steps.capture_since_ns if observing else 0)
        gap_ns = max(_LEAST_GAP_NS, (now_ns - self._began_ns) * _GAP_SHARE_OF_RUN)
        overdue = now_ns - since_ns > (_SECOND_NS if observing else gap_ns)
        if spill or (self.worth_writing and (asked or overdue)):
            self._flushed_ns, self._flushed_bytes = now_ns, captured
            self._sink.flush()
            self._check_size()
        if not observing:
            return _REST_S
        self._check_open_step(now_ns, captured)
        # The sooner a filling buffer is emptied, the less memory its columns take.
        filling = spill or captured - self._flushed_bytes > _SPILL_BYTES // 2
        return _FILLING_S if filling else _WATCH_S

    def _check_size(self) -> None:
        size = self._sink.bytes_written + self._workers.bytes_written
        if self._sink.failed:
            self._steps.halt()
        elif size > self._settings.max_bytes and not self._over_limit:
            self._over_limit = True
            self._rows.note(
                "size-limit",
                f"The recording reached its limit of {self._settings.max_bytes / 1e6:g} MB a rank. "
                "From there on it has the pulse, and one short window each time the step "
                "count doubles. --max-size raises the limit.",
            )
            self._steps.thin()
            self._steps.halt()

    def _check_open_step(self, now_ns: int, captured: int) -> None:
        if self._steps.closed != self._step_began[0]:
            self._step_began = self._steps.closed, captured
        unbounded = self._settings.schedule == "all" and not self._over_limit
        too_long = not self._steps.closed and now_ns - self._steps.start_ns > _LONGEST_STARTUP_NS
        too_large = captured - self._step_began[1] > _LONGEST_STEP_BYTES
        if (too_long and not (unbounded and self.worth_writing)) or (too_large and not unbounded):
            self._steps.halt()
