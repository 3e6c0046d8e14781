"""Notes the garbage collections that free tensors."""

import gc
import sys
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from time import perf_counter_ns
from typing import Any

import torch

from torchblame.record.parts import Part, PartContext

_MOST_ROWS = 10_000


class CollectorWatch(Part):
    def __init__(self, context: PartContext) -> None:
        self._rows = context.rows["collections"]
        self._rows_left = _MOST_ROWS
        self._pairing = threading.Lock()  # the last tick comes from another thread
        self._readings: deque[tuple[int, int]] = deque()  # before and after each collection
        # Each instance holds a reference to its class, which so counts the live tensors.
        tensors = map(sys.getrefcount, repeat(torch.Tensor))
        readings = zip(iter(perf_counter_ns, None), tensors, strict=False)
        self._callback = _advancing(map(self._readings.append, readings))
        gc.callbacks.append(self._callback)

    def tick(self, now_ns: int) -> None:
        with self._pairing:
            taken = [self._readings.popleft() for _ in range(len(self._readings) // 2 * 2)]
        for (start_ns, before), (end_ns, after) in zip(taken[::2], taken[1::2], strict=True):
            if after < before and self._rows_left:
                self._rows_left -= 1
                self._rows.append((start_ns, end_ns, before - after))

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        self.close()
        self.tick(end_ns)

    def recording_stopped(self) -> None:
        self.close()

    def close(self) -> None:
        gc.callbacks[:] = [other for other in gc.callbacks if other is not self._callback]


def _advancing(iterator: Iterator[None]) -> Any:
    """A callback that advances the iterator, and runs no Python code.

    A signal's handler can run in any Python code, and the collector swallows what a callback
    raises, even a Ctrl-C. Looking up `__call__` does the work, and `slice` takes the arguments.
    """
    functions = map({None: slice}.get, iterator)
    return type("Callback", (), {"__call__": property(partial(next, functions))})()
