"""What a recording notes about the loop beside its steps: fetches, tensors' roles, settings."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchblame.record.memory.census import Census
from torchblame.record.parts import Clock
from torchblame.record.program import describe
from torchblame.record.program.objects import attributes
from torchblame.record.program.padding import padding_of
from torchblame.record.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.record.session.worker_starts import WorkerStarts
from torchblame.record.steps.hooks.backward import BackwardPass
from torchblame.record.steps.keeper import Capture, StepKeeper
from torchblame.record.steps.loop import LoopNotes
from torchblame.record.steps.places import split_phase
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, SpanKind

# Some loops make one for each step, and describing it takes 0.1 ms.
_MOST_OPTIMIZERS_DESCRIBED = 64


class RecordingNotes(LoopNotes):
    def __init__(
        self,
        meta: ProcessMeta,
        rows: Rows,
        observer: Observer,
        steps: StepKeeper,
        census: Census | None,
        clock: Clock,
        between_steps: Callable[[int], None],
        worker_starts: WorkerStarts,
    ) -> None:
        self._meta = meta
        self._rows = rows
        self._observer = observer
        self._steps = steps
        self._census = census
        self._clock = clock
        self._between_steps = between_steps
        self._worker_starts = worker_starts
        self._optimizers_seen = 0

    def phases_named(self, phases: Iterable[str]) -> None:
        for name, file, function in map(split_phase, phases):
            # Python has the script's path as it was given, and an imported file's without links.
            for path in {file, os.path.realpath(file)}:
                self._rows["phase_functions"].append((name, describe.encodable(path), function))

    def new_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers_seen += 1
        if self._optimizers_seen <= _MOST_OPTIMIZERS_DESCRIBED:
            describe.add_optimizer(self._meta, optimizer)

    def new_iteration(self, loader: DataLoader[Any], start_ns: int) -> None:
        self._worker_starts.started(loader, start_ns, self._clock())
        describe.add_loader(self._meta, loader)

    def fetched(self, start_ns: int, iterator: Any, batch: object = None) -> None:
        """The iterator's seed is what its workers are known by."""
        if self._worker_starts.without_batch:
            self._worker_starts.fetched(iterator, self._clock() - start_ns)
        if self._steps.capture is Capture.OFF:
            return
        length_ns, observer, own = self._clock() - start_ns, self._observer, attributes(iterator)
        name = observer.name(type(own["_dataset"]).__name__ if "_dataset" in own else "")
        key = own.get("_base_seed", NONE) if own.get("_num_workers") else NONE
        thread, stack = threading.get_native_id(), observer.stack()
        self._rows["spans"].append((thread, SpanKind.FETCH, name, start_ns, length_ns, stack, key))
        if padding := padding_of(batch):
            self._rows["padding"].append((start_ns, *padding, stack))

    def generated(self, start_ns: int, end_ns: int, size: tuple[int, int, int]) -> None:
        self._rows["generations"].append((start_ns, end_ns, *size))

    def optimizer_stepped(self, optimizer: Optimizer, now_ns: int, may_end_step: bool) -> None:
        if self._steps.capture is not Capture.OFF:
            if may_end_step:
                self._observer.end_optimizer_range()
            if self._census:
                self._census.take_in_step(now_ns, optimizer)

    def gradients_made(self, backward: BackwardPass, now_ns: int) -> None:
        if self._census and self._steps.observing:
            self._census.take_in_step(now_ns, None, backward.weights(), backward.gradients())

    def step_ended_without_update(self, now_ns: int) -> None:
        census = self._census
        if census and not census.taken_in_step and self._steps.capture is not Capture.OFF:
            census.take_in_step(now_ns, None)

    def between_steps(self, paused_ns: int) -> None:
        self._between_steps(paused_ns)
