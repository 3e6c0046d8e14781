"""One recording of one main process: connects the loop's events to the steps and the writer."""

import functools
import shutil
import threading
from collections.abc import Callable, Hashable
from time import perf_counter_ns
from typing import Any, Concatenate, ParamSpec

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchblame.record import regions
from torchblame.record.compile.watch import CompileWatch
from torchblame.record.device.nvtx import open_nvtx
from torchblame.record.memory import failures
from torchblame.record.memory.census import Census
from torchblame.record.memory.levels import MemoryLevels
from torchblame.record.observers.choice import open_observer
from torchblame.record.output.sink import Sink
from torchblame.record.program import describe, job
from torchblame.record.program.thread_names import ThreadNames
from torchblame.record.rows import Rows
from torchblame.record.session.capture import POLL_NS, CaptureWatch
from torchblame.record.session.upkeep import Upkeep
from torchblame.record.settings import Settings
from torchblame.record.steps.fetches import note_fetch
from torchblame.record.steps.finder import TRAIN, StepFinder
from torchblame.record.steps.hooks import LoopHooks, TorchAutograd
from torchblame.record.steps.keeper import StepKeeper
from torchblame.record.steps.optimizers import Optimizers
from torchblame.record.steps.schedule import Plan
from torchblame.record.workers.link import WorkerLink

P = ParamSpec("P")
# Called on the loop's thread with a finished window's start, end and stage.
WindowHandler = Callable[[int, int, str], None]


def _guarded(
    method: Callable[Concatenate["Session", P], None],
) -> Callable[Concatenate["Session", P], None]:
    """A fault of ours ends the recording, with one warning, and never the training."""

    @functools.wraps(method)
    def call(session: "Session", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if session.active:
            try:
                method(session, *args, **kwargs)
            except Exception as error:
                session.give_up(error)

    return call


class Session:
    def __init__(
        self,
        settings: Settings,
        startup_ns: int = 0,
        plan: Plan | None = None,
        on_window: WindowHandler | None = None,
        keep_if_idle: bool = True,
    ) -> None:
        """`startup_ns` is how long the program has run already.

        Without `keep_if_idle`, a process that runs no operator leaves nothing behind.
        """
        self.active = True
        self.settings = settings
        self.meta = meta = describe.new_meta(settings, "main")
        meta.rank, meta.world_size = job.rank_from_environment() or (None, None)
        self._on_window = on_window
        self._keep_if_idle = keep_if_idle
        self._rows = rows = Rows()
        self._observer = observer = open_observer(settings, rows, meta)
        self._nvtx = open_nvtx(rows, meta.recorder) if settings.nvtx else None
        self.sink = Sink(settings.out, meta, observer, rows)
        self._levels = MemoryLevels(observer, rows) if settings.memory else None
        self._optimizers = optimizers = Optimizers()
        self._census = Census(observer, rows, optimizers) if settings.memory else None
        lines = settings.compile_lines and settings.stacks
        self._compiles = compiles = CompileWatch(observer, rows, meta.epoch_offset_ns, lines)
        self._steps = StepKeeper(
            observer, rows, self._levels, compiles, settings.schedule, plan, self._switched
        )
        self._steps.speaks = on_window is not None
        autograd = TorchAutograd(optimizers.watched_parameter)
        self._finder: StepFinder | None = StepFinder(self._steps, autograd)
        self._loop_thread = threading.get_ident()
        self._fetching: Hashable = None  # the loop's site, while it waits for a batch
        self._steps_seen = 0
        self._captures = CaptureWatch(settings.out)
        self._next_poll_ns, self._steps_polled = perf_counter_ns() + POLL_NS, 0
        self._workers = WorkerLink(settings, meta)
        self._upkeep = Upkeep(settings, self.sink, observer, rows, self._steps, self._workers)
        self._upkeep.wanted = keep_if_idle
        self._hooks = LoopHooks(self)
        self._thread_names = ThreadNames(rows, lambda: self._steps.observing)
        self._steps.settle()
        self._steps.start_ns = perf_counter_ns()
        # Our own set-up, which may include a build, is not the program's start-up.
        meta.start_ns = self._steps.start_ns - startup_ns

    @property
    def steps_ended(self) -> int:
        return self._steps.closed

    @_guarded
    def adopt_older_tensors(self) -> None:
        if self._census:
            self._census.adopt_older_tensors()
        self._steps.start_ns = perf_counter_ns()

    # The loop, as its hooks report it

    @_guarded
    def optimizer_stepped(self, optimizer: Optimizer, now_ns: int) -> None:
        if optimizer is not self._optimizers.latest() and self._optimizers.add(optimizer):
            describe.add_optimizer(self.meta, optimizer)
            self._note_rank()
        if self._finder:
            if threading.get_ident() != self._loop_thread:
                self._follow_this_thread()
            elif self._finder.is_whole_pass(id(optimizer)) and self._steps.close_idle(now_ns):
                if now_ns > self._next_poll_ns:
                    self._compiles.poll(self._steps.thread)
                    self._carry_on(now_ns)
                return
            # These must be taken now, in case this proves to be the end of a step.
            if self._steps.observing_since_ns is not None:
                self._observer.end_optimizer_range()
                self._take_census(now_ns, optimizer)
            if self._levels:
                self._levels.read(now_ns)
            self._finder.optimizer_stepped(id(optimizer), now_ns)
        else:
            self._take_census(now_ns, optimizer)
        self._carry_on(now_ns)

    @_guarded
    def iteration_began(self, loader: DataLoader[Any], start_ns: int) -> None:
        describe.add_loader(self.meta, loader)
        self._note_fetch(start_ns)

    @_guarded
    def batch_wanted(self, site: Hashable, now_ns: int) -> None:
        # A loader inside a dataset, or on a prefetching thread, does not drive the loop.
        if self._finder and self._fetching is None and threading.get_ident() == self._loop_thread:
            self._fetching = site
            self._finder.batch_wanted(site, now_ns)
            if self._steps.start_ns == now_ns:
                self._take_census(now_ns, None)
                self._carry_on(now_ns)

    @_guarded
    def batch_arrived(self, site: Hashable, iterator: Any, start_ns: int) -> None:
        if site == self._fetching:
            self._fetching = None
        if iterator is not None:
            self._note_fetch(start_ns, iterator)

    @_guarded
    def batches_ended(self, site: Hashable, start_ns: int) -> None:
        self._note_fetch(start_ns)
        if site == self._fetching:
            self._fetching = None
            if self._finder:
                now_ns = perf_counter_ns()
                self._finder.batches_ended(site, now_ns)
                self._carry_on(now_ns)

    # The loop, as the program describes it

    @_guarded
    def end_step(self) -> None:
        now_ns = perf_counter_ns()
        self._finder = None
        self._follow_this_thread()
        if self._steps.stage:
            if self._census and not self._census.taken_in_step:
                self._take_census(now_ns, None)
            self._steps.close(self._steps.stage, now_ns, "manual")
        self._carry_on(now_ns)

    @_guarded
    def begin_step(self, stage: str | None) -> None:
        now_ns = perf_counter_ns()
        self._finder = None
        self._follow_this_thread()
        self._steps.begin_by_hand()
        self._steps.reopen(stage, now_ns)
        self._carry_on(now_ns)

    # Endings

    def finish(self, error: BaseException | None, only_with_steps: bool = False) -> None:
        if only_with_steps and not self._steps.closed:
            self._discard()
        self._write_ending(None if isinstance(error, SystemExit) else error)
        self._workers.switch(False)
        self._upkeep.end()
        self.sink.close()
        self.abandon()

    def abandon(self) -> None:
        self.active = False
        regions.stop_sending()
        if self._nvtx:
            self._nvtx.switch(False)
        self._upkeep.end()
        self._hooks.remove()
        self._compiles.remove()
        self._thread_names.remove()
        self._workers.remove()
        self._observer.close()
        if self._levels:
            self._levels.close()

    def give_up(self, error: Exception) -> None:
        self._rows.note(
            "recorder-failed",
            f"recording has stopped after a fault in torchblame ({failures.describe(error)}). "
            "Training goes on, and what was recorded can be read.",
            aloud=True,
        )
        self._upkeep.flush_soon()
        self._go_quiet()

    def _go_quiet(self) -> None:
        """The hooks stay until the end, since torch may be looping over them now."""
        self.active = False
        self._observer.halt()
        self._switched(False)

    @_guarded
    def _write_ending(self, error: BaseException | None) -> None:
        now_ns = perf_counter_ns()
        if error is not None:
            self.meta.error = failures.describe(error)
            if failures.is_out_of_memory(error):
                whole = self.meta.ledger == "whole"
                failures.note_out_of_memory(error, now_ns, self._observer, self._rows, whole)
        if self._census and (error is not None or not self._steps.closed):
            self._census.take(now_ns)
        if self._finder:
            self._finder.finish(now_ns, failed=error is not None)
        idle = not self._keep_if_idle and not self._steps.closed
        self._steps.finish(now_ns, failed=error is not None)
        self._observer.catch_up()
        self._note_rank()
        if not self.settings.records_rank(self.meta.rank):
            self._discard()
            return
        self._hand_over_windows()
        describe.add_torch_state(self.meta)
        self.meta.end_ns = now_ns
        self.sink.flush(only_with_operators=idle, last=True)

    def _discard(self) -> None:
        self._go_quiet()
        self.sink.close()
        shutil.rmtree(self.sink.folder, ignore_errors=True)

    # Between two stretches of the program

    def _take_census(self, now_ns: int, optimizer: Optimizer | None) -> None:
        if self._census and self._steps.observing_since_ns is not None:
            self._census.take_in_step(now_ns, optimizer)

    def _carry_on(self, paused_ns: int) -> None:
        steps = self._steps
        if steps.closed != self._steps_seen:
            if not self._steps_seen:
                self._first_step_ended()
            self._steps_seen = steps.closed
            if self._census:
                self._census.taken_in_step = 0
            if paused_ns > self._next_poll_ns:
                self._poll(paused_ns)
            if not self.active:
                return
        steps.settle()
        if steps.finished_windows:
            self._hand_over_windows()
        steps.resume(paused_ns)

    def _first_step_ended(self) -> None:
        describe.add_torch_state(self.meta)
        self._observer.end_startup()
        self._note_rank()
        if self.settings.records_rank(self.meta.rank):
            self._upkeep.wanted = True
        else:
            self._discard()

    def _poll(self, now_ns: int) -> None:
        if self.sink.failed:
            self._go_quiet()
            return
        if self._captures.has_request():
            plan = self._steps.plans[TRAIN if self._optimizers else self._steps.stage or TRAIN]
            steps_per_poll = self._steps_seen - self._steps_polled
            if steps := self._captures.answer(
                plan.step, steps_per_poll, (self.meta.world_size or 1) > 1
            ):
                plan.capture(steps)
        self._next_poll_ns, self._steps_polled = now_ns + POLL_NS, self._steps_seen
        self._upkeep.steps_went_by(now_ns)

    def _hand_over_windows(self) -> None:
        windows, self._steps.finished_windows = self._steps.finished_windows, []
        self._upkeep.flush_soon()
        for window in windows if self._on_window else ():
            assert self._on_window
            self._on_window(*window)

    def _switched(self, observing: bool) -> None:
        self._workers.switch(observing)
        target = regions.Target(self._observer, self._rows, self._nvtx)
        regions.send_to(target if observing else None)
        if self._nvtx:
            self._nvtx.switch(observing)
        if observing:
            self._upkeep.watch_closely()

    def _follow_this_thread(self) -> None:
        if threading.get_ident() != self._loop_thread:
            self._loop_thread = threading.get_ident()
            self._steps.thread = threading.get_native_id()

    def _note_fetch(self, start_ns: int, iterator: Any = None) -> None:
        if self._steps.observing_since_ns is not None:
            note_fetch(self._observer, self._rows, start_ns, iterator)

    def _note_rank(self) -> None:
        if place := job.rank_from_process_group():
            self.meta.rank, self.meta.world_size = place
