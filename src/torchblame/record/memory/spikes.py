"""Notes the steps that are out of the ordinary in their graphs or their memory."""

import sys
import time

import torch

from torchblame.record.device import graphs
from torchblame.record.device.devices import gpus_in_use
from torchblame.record.hooking.shield import suppress
from torchblame.record.memory.levels import next_node_number
from torchblame.record.parts import Part, PartContext, Step

_CHANGE, _MOST_ROWS = 1.5, 10_000
_FIRST_STEPS, _MOST_GUESSES = 8, 4
_LONG_FACTOR, _SHORTEST_NS = 2, 4 * 10**6  # filling that much memory takes longer
_LEAST_SHARE, _LEAST_BYTES = 0.1, 16 * 2**20


class GraphSizes(Part):
    """Tells evaluation that builds graphs from evaluation that doesn't, outside windows."""

    def __init__(self, context: PartContext) -> None:
        self._rows = context.rows["graph_nodes"]
        self._rows_left = _MOST_ROWS
        self._number = next_node_number()
        self._fewest, self._most = 1.0, 0.0

    def step_ended(self, step: Step) -> None:
        before, self._number = self._number, next_node_number()
        nodes = self._number - before
        if not self._fewest <= nodes <= self._most and self._rows_left and nodes >= 0:
            self._rows_left -= 1
            self._fewest, self._most = nodes / _CHANGE, nodes * _CHANGE
            self._rows.append((step.end_ns, nodes))

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        self._rows.append((end_ns, max(next_node_number() - self._number, 0)))


class PeakSteering(Part):
    """Between windows, only the native recorder knows a peak's blocks, and only on the CPU.

    But what sets a new peak in step N, such as an evaluation, tends to come again in step 2N.
    """

    def __init__(self, context: PartContext) -> None:
        self._request_window = context.request_window
        self._highest: list[int] = []
        self._usual_ns = 0.0
        self._guesses_left = _MOST_GUESSES
        self._due: set[tuple[str, int]] = set()
        self._follows_cpu = context.meta.ledger == "whole"
        self._busy_ns = 0

    def step_ended(self, step: Step) -> None:
        if self._due and (step.stage, step.number) in self._due:
            self._due.discard((step.stage, step.number))
            self._request_window()
        if gpus_in_use():
            length_ns = step.end_ns - step.start_ns
        elif self._follows_cpu:
            return
        else:  # by its own work: our writer raises the resident size too, while the loop waits
            before_ns, self._busy_ns = self._busy_ns, time.thread_time_ns()
            length_ns = self._busy_ns - before_ns
        if step.observed or step.number < _FIRST_STEPS:
            self._highest, self._usual_ns = self._high_marks(), length_ns
        elif length_ns < _LONG_FACTOR * self._usual_ns:
            self._usual_ns += (length_ns - self._usual_ns) / 8
        elif self._guesses_left:
            before, self._highest = self._highest, self._high_marks()
            marks = zip(before, self._highest, strict=False)
            has_risen = any(new - old > max(old * _LEAST_SHARE, _LEAST_BYTES) for old, new in marks)
            if has_risen and length_ns >= _SHORTEST_NS:
                self._guesses_left -= 1
                # Steps may be counted from 0 or 1, so the window begins a little early.
                self._due.add((step.stage, 2 * step.number - 2))

    def _high_marks(self) -> list[int]:
        marks = [] if self._follows_cpu else [_most_resident_bytes()]
        with suppress(RuntimeError):  # a pluggable allocator keeps no totals
            for index in () if graphs.is_capturing_through_torch() else gpus_in_use():
                marks.append(torch._C._cuda_memoryStats(index)["allocated_bytes"]["all"]["peak"])
        return marks


def _most_resident_bytes() -> int:
    try:
        import resource
    except ImportError:
        return 0
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most if sys.platform == "darwin" else most * 1024
