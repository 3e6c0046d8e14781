"""Follows storages that are older than the profiler, whose frees torch does not report."""

import functools
import threading
import weakref
from collections.abc import Iterator
from itertools import repeat
from time import perf_counter_ns

import torch

from torchblame.record.rows import Rows
from torchblame.store.schema import NONE


class OlderStorages:
    def __init__(self, rows: Rows, cpu: int) -> None:
        self._allocs = rows["allocs"]
        self._cpu = cpu
        # torch keeps a storage's Python object for as long as the storage lives.
        self._watched: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def adopt(self, storage: torch.UntypedStorage) -> None:
        address = storage.data_ptr() if storage.device.type == "cpu" else 0
        if address and address not in self._watched:
            size = storage.nbytes()
            # No Python runs in the callback, where an exception from a signal would be lost.
            frees = map(self._allocs.append, self._rows_for(address, -size))
            self._watched[address] = weakref.ref(storage, functools.partial(next, frees))
            self._allocs.append(next(self._rows_for(address, size)))

    def lose_sight(self) -> None:
        self._watched.clear()

    def _rows_for(self, address: int, size: int) -> Iterator[tuple[int, ...]]:
        """Each has the thread that takes it, and the time."""
        fixed = map(repeat, (self._cpu, address, size, NONE, NONE, NONE))
        threads, times = iter(threading.get_native_id, None), iter(perf_counter_ns, None)
        return zip(threads, times, *fixed, strict=False)
