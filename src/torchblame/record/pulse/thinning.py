"""Keeps the tables that have a row for each step from growing with a very long run."""

import threading
from typing import Any, cast

from torchblame.record.parts import Part, PartContext, Step
from torchblame.store.schema import TABLES
from torchblame.store.step_sample import ALL_KEPT, LASTING_NS, is_sampled, kept_share

# Each row of these begins with a step's end.
_COMPANIONS = ("step_cpu", "step_memory", "step_device", "speed_probes")
_DEVICE, _PEAK = map(list(TABLES["step_memory"]).index, ("device", "peak_bytes"))
_ENDS_REMEMBERED = 10_000  # a device's rows come some steps late

Row = tuple[Any, ...]


class StepThinning(Part):
    """Beside `store.step_sample`, it keeps observed steps, new peaks of memory, and the latest."""

    def __init__(self, context: PartContext) -> None:
        self._rows = context.rows
        self._lock = threading.Lock()
        self._since_ns: int | None = None  # the time before the first step that may be left out
        self._waiting: dict[str, list[Row]] = {table: [] for table in _COMPANIONS}
        self._kept: dict[str, list[Row]] = {table: [] for table in ("steps", *_COMPANIONS)}
        self._kept_ends: dict[int, None] = {}
        self._latest: list[Step] = []  # whether it is needed depends on the next
        self._peaks: dict[int, tuple[int, int]] = {}  # by device: bytes, and the step's end

    def tick(self, now_ns: int) -> None:
        with self._lock:
            self._sift(keep_latest=False)

    def before_write(self) -> None:
        with self._lock:
            self._sift(keep_latest=True)
            for table, kept in self._kept.items():
                self._rows[table].extendleft(reversed(kept + self._waiting.get(table, [])))
                kept.clear()
            for waiting in self._waiting.values():
                waiting.clear()

    def _sift(self, keep_latest: bool) -> None:
        if self._since_ns is None:
            queue = self._rows["steps"]
            if not queue or queue[-1][1] < ALL_KEPT:
                return
            self._since_ns = queue[0][3]
        steps = self._latest + cast(list[Step], self._rows.take("steps"))
        for table, waiting in self._waiting.items():
            waiting += self._rows.take(table)
        self._latest = [] if keep_latest else steps[-1:]
        if not steps:
            return
        peak_ends = self._peak_ends()
        previous = None
        for step in steps[: len(steps) - len(self._latest)]:
            if _is_wanted(step) or step.end_ns in peak_ends or step is steps[-1]:
                self._kept["steps"].append(step)
                # A step's pace is measured from the mark of the one before it.
                self._kept_ends[previous.end_ns if previous else step.end_ns] = None
                self._kept_ends[step.end_ns] = None
            previous = step
        if previous:
            if self._latest and _is_wanted(self._latest[0]):
                self._kept_ends[previous.end_ns] = None
            self._sift_companions(previous.end_ns, self._since_ns)

    def _peak_ends(self) -> set[int]:
        """Of the step with each device's highest peak so far."""
        for row in self._waiting["step_memory"]:
            if row[_PEAK] > self._peaks.get(row[_DEVICE], (0, 0))[0]:
                self._peaks[row[_DEVICE]] = row[_PEAK], row[0]
        return {end_ns for _, end_ns in self._peaks.values()}

    def _sift_companions(self, decided_ns: int, since_ns: int) -> None:
        ends = self._kept_ends
        for table, waiting in self._waiting.items():
            self._kept[table] += [row for row in waiting if row[0] in ends or row[0] <= since_ns]
            waiting[:] = [row for row in waiting if row[0] > decided_ns]
        self._kept_ends = dict.fromkeys(list(ends)[-_ENDS_REMEMBERED:])


def _is_wanted(step: Step) -> bool:
    lasting = step.end_ns - step.start_ns >= LASTING_NS
    return step.observed or lasting or bool(is_sampled(step.number, kept_share(step.number)))
