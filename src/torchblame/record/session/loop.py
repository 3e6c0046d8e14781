"""Takes what the hooks and the program say about the loop to the step finder and the keeper."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchblame.record.memory.census import Census
from torchblame.record.parts import PartContext
from torchblame.record.program import describe
from torchblame.record.steps.fetches import note_fetch
from torchblame.record.steps.finder import StepFinder
from torchblame.record.steps.hooks import TorchAutograd
from torchblame.record.steps.keeper import Capture, StepKeeper
from torchblame.record.steps.optimizers import Optimizers


class Loop:
    def __init__(
        self,
        context: PartContext,
        steps: StepKeeper,
        between_steps: Callable[[int], None],
    ) -> None:
        """`between_steps` is told since when the program has waited, wherever a step may begin."""
        self.optimizers = optimizers = Optimizers()
        observer, rows = context.observer, context.rows
        self.census = Census(observer, rows, optimizers) if context.settings.memory else None
        self.next_poll_ns = 0  # until then, an unobserved step need not call `between_steps`
        self._context = context
        self._steps = steps
        self._between_steps = between_steps
        self._finder = StepFinder(steps, TorchAutograd(optimizers.watched_parameter))
        self._program_marks_steps = False
        self._thread = threading.get_ident()
        self._fetching: Hashable = None  # the loop's site, while it waits for a batch

    # As the hooks report it

    def optimizer_stepped(self, optimizer: Optimizer, now_ns: int) -> None:
        if optimizer is not self.optimizers.latest() and self.optimizers.add(optimizer):
            describe.add_optimizer(self._context.meta, optimizer)
        if self._program_marks_steps:
            self._take_census(now_ns, optimizer)
        elif (
            threading.get_ident() == self._thread
            and self._finder.is_whole_pass(id(optimizer))
            and self._steps.close_unobserved(now_ns, "optimizer")
        ):
            if now_ns < self.next_poll_ns:
                return
        else:
            self._follow_this_thread()
            # These must be taken now, in case this proves to be the end of a step.
            if self._steps.capture is not Capture.OFF:
                self._context.observer.end_optimizer_range()
                self._take_census(now_ns, optimizer)
            self._steps.may_end(now_ns)
            self._finder.optimizer_stepped(id(optimizer), now_ns)
        self._between_steps(now_ns)

    def iteration_began(self, loader: DataLoader[Any], start_ns: int) -> None:
        describe.add_loader(self._context.meta, loader)
        self._note_fetch(start_ns)

    def batch_wanted(self, site: Hashable, now_ns: int) -> None:
        # A loader inside a dataset, or on a prefetching thread, does not drive the loop.
        drives_loop = self._fetching is None and threading.get_ident() == self._thread
        if drives_loop and not self._program_marks_steps:
            self._fetching = site
            if not self._finder.feeds_training(site):
                self._steps.may_end(now_ns)
            self._finder.batch_wanted(site, now_ns)
            if self._steps.start_ns == now_ns:
                self._take_census(now_ns, None)
                self._between_steps(now_ns)

    def batch_arrived(self, site: Hashable, iterator: Any, start_ns: int) -> None:
        if site == self._fetching:
            self._fetching = None
        if iterator is not None:
            self._note_fetch(start_ns, iterator)

    def batches_ended(self, site: Hashable, start_ns: int) -> None:
        self._note_fetch(start_ns)
        if site == self._fetching:
            self._fetching = None
            if not self._program_marks_steps:
                now_ns = self._context.clock()
                self._finder.batches_ended(site, now_ns)
                self._between_steps(now_ns)

    # As the program describes it

    def end_step(self) -> None:
        now_ns = self._context.clock()
        self._program_marks_steps = True
        self._follow_this_thread()
        if self._steps.stage:
            if self.census and not self.census.taken_in_step:
                self._take_census(now_ns, None)
            self._steps.close(self._steps.stage, now_ns, "manual")
        self._between_steps(now_ns)

    def begin_step(self, stage: str | None) -> None:
        now_ns = self._context.clock()
        self._program_marks_steps = True
        self._follow_this_thread()
        self._steps.begin_by_hand()
        self._steps.reopen(stage, now_ns)
        self._between_steps(now_ns)

    # For the session

    def recover(self) -> None:
        """An exception of the program's has cut short any one of these methods."""
        self._fetching = None
        self._finder.forget_open_step()
        self._steps.recover()

    def finish(self, now_ns: int, failed: bool) -> None:
        if self.census and (failed or not self._steps.closed):
            self.census.take(now_ns)
        if not self._program_marks_steps:
            self._finder.finish(now_ns, failed)

    def _follow_this_thread(self) -> None:
        if threading.get_ident() != self._thread:
            self._steps.move_to(threading.get_native_id())
            self._thread = threading.get_ident()

    def _take_census(self, now_ns: int, optimizer: Optimizer | None) -> None:
        if self.census and self._steps.capture is not Capture.OFF:
            self.census.take_in_step(now_ns, optimizer)

    def _note_fetch(self, start_ns: int, iterator: Any = None) -> None:
        if self._steps.capture is not Capture.OFF:
            note_fetch(self._context.observer, self._context.rows, start_ns, iterator)
