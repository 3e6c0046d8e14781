"""Follows storages that are older than the profiler, whose frees torch does not report."""

import functools
import threading
import weakref
from time import perf_counter_ns

import torch

from torchblame.record.hooking.compat import never_compile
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
            freed = functools.partial(self._freed, address, storage.nbytes())
            self._watched[address] = weakref.ref(storage, freed)
            self._add(address, storage.nbytes())

    def lose_sight(self) -> None:
        self._watched.clear()

    @never_compile
    def _freed(self, address: int, size: int, _reference: object) -> None:
        self._add(address, -size)

    @never_compile
    def _add(self, address: int, size: int) -> None:
        thread = threading.get_native_id()
        self._allocs.append((thread, perf_counter_ns(), self._cpu, address, size, NONE, NONE, NONE))
