"""Times each start of a DataLoader's workers."""

import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from torchblame.record.program.objects import attributes
from torchblame.record.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE

_MOST_DATASETS = 64


class _Start(NamedTuple):
    time_ns: int
    wait_ns: int
    new_loader: bool
    persistent: bool
    init_stack: int


class WorkerStarts:
    def __init__(
        self, rows: Rows, observer: Observer, first_batch_ns: Callable[[], tuple[int, int]]
    ) -> None:
        """`first_batch_ns` gives what the newest worker took to set up, and for that batch."""
        self._rows, self._observer, self._first_batch_ns = rows, observer, first_batch_ns
        # Both by the dataset's `id`.
        self.without_batch: dict[int, _Start] = {}
        self._loaders: dict[int, weakref.ref[DataLoader[Any]]] = {}

    def started(self, loader: DataLoader[Any], start_ns: int, end_ns: int) -> None:
        own = attributes(loader)
        workers, dataset = own.get("num_workers"), id(own.get("dataset"))
        if type(workers) is int and not workers:
            return
        if len(self._loaders) >= _MOST_DATASETS:
            self._loaders.clear()
            self.without_batch.clear()
        last = self._loaders.get(dataset)
        self._loaders[dataset] = weakref.ref(loader)
        self.without_batch[dataset] = _Start(
            start_ns,
            end_ns - start_ns,
            last is not None and last() is not loader,
            own.get("persistent_workers") is True,
            self._frame_of(own.get("worker_init_fn")),
        )

    def fetched(self, iterator: Any, wait_ns: int) -> None:
        own = attributes(iterator)
        dataset = id(own.get("_dataset"))
        if (start := self.without_batch.pop(dataset, None)) and (workers := own.get("_workers")):
            setup_ns, batch_ns = self._first_batch_ns()
            wait_ns = start.wait_ns + max(wait_ns - batch_ns, 0)
            times = start.time_ns, wait_ns, setup_ns
            loader = len(workers), start.new_loader, start.persistent
            stacks = self._observer.stack(), start.init_stack
            self._rows["worker_starts"].append((dataset, *times, *loader, *stacks))

    def _frame_of(self, function: object) -> int:
        if type(function) is not FunctionType:
            return NONE
        code = function.__code__
        place = code.co_filename, code.co_qualname, code.co_firstlineno
        return self._observer.child_stack(NONE, *place, NONE)
