"""The stacks that one thread has been in, and since when."""

import bisect
import threading
from itertools import accumulate, compress, repeat
from operator import sub
from time import perf_counter_ns

from torchblame.record.device.kineto.columns import Columns
from torchblame.store.schema import NONE


class Stretch:
    """A part of a trail that has been cut off."""

    def __init__(self, times: list[int], stacks: list[int]) -> None:
        self._times, self._stacks = times, stacks

    def stack_at(self, time_ns: int) -> int:
        index = bisect.bisect_right(self._times, time_ns) - 1
        return self._stacks[index] if 0 <= index < len(self._stacks) else NONE


class Trail:
    """Only its own thread appends, in single calls, so any other may cut."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self.moves: list[int] = []  # time, stack, time, stack, …
        self.module_calls: list[int] = []  # likewise
        self.compilations: list[tuple[int, int]] = []  # starts and ends
        self.due_ns = 0  # when the thread next attends to its profiler
        self._cutting = threading.RLock()

    def end(self) -> None:
        """Nothing is known of the thread from here on."""
        if self.moves:
            self.moves += perf_counter_ns(), NONE

    def cut(self, columns: Columns) -> Stretch:
        """Move what has gathered to `columns`."""
        with self._cutting:
            now_ns = perf_counter_ns()
            calls = self.module_calls[:]
            del self.module_calls[: len(calls)]
            moves = self.moves[:]
            goes_on = moves and moves[-1] != NONE
            self.moves[: len(moves)] = (now_ns, moves[-1]) if goes_on else ()
        if calls:
            threads = repeat(self.thread, len(calls) // 2)
            columns.add("module_calls", (threads, calls[::2], calls[1::2]))
        # The thread may have read the clock before the last cut, and appended after it.
        times, stacks = list(accumulate([*moves[::2], now_ns], max)), moves[1::2]
        inside = list(map(NONE.__ne__, stacks))
        if any(inside):
            lengths = map(sub, times[1:], times)
            samples = (repeat(self.thread), times, lengths, stacks)
            columns.add("samples", [compress(column, inside) for column in samples])
        return Stretch(times, stacks)
