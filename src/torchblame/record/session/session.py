"""The life of one recording in one main process."""

import functools
import shutil
from collections.abc import Callable, Sequence
from enum import Enum, auto
from time import perf_counter_ns
from typing import ParamSpec

from torchblame.errors import say
from torchblame.record import job
from torchblame.record.compile.watch import CompileWatch
from torchblame.record.device.devices import cuda_is_awake
from torchblame.record.hooking.shield import from_program, pass_on
from torchblame.record.memory import failures
from torchblame.record.memory.census import Census
from torchblame.record.observers.choice import open_observer
from torchblame.record.output.sink import Sink
from torchblame.record.parts import Clock, PartContext, PartMaker, Parts, tell
from torchblame.record.program import describe
from torchblame.record.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.record.session.capture import POLL_NS, CaptureWatch
from torchblame.record.session.forked_exit import note_kineto_use
from torchblame.record.session.notes import RecordingNotes
from torchblame.record.session.part_list import PARTS
from torchblame.record.session.upkeep import Upkeep
from torchblame.record.session.worker_starts import WorkerStarts
from torchblame.record.settings import Settings
from torchblame.record.steps.finder import TRAIN
from torchblame.record.steps.inference import DECODE, PREDICT
from torchblame.record.steps.keeper import Capture, StepKeeper
from torchblame.record.steps.loop import Loop
from torchblame.record.steps.loop_hooks import LoopHooks
from torchblame.record.steps.optimizers import Optimizers
from torchblame.record.steps.schedule import Plan
from torchblame.record.workers.link import WorkerLink
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, SpanKind

P = ParamSpec("P")
# Called on the loop's thread with a finished window's start, end and stage.
WindowHandler = Callable[[int, int, str], None]

# Our work between two steps is in neither; inside a step, it is marked from this length on.
_OWN_WORK_NOTED_NS = 20_000


class State(Enum):
    """A session only moves down this list."""

    STARTING = auto()  # no step has ended: everything is observed, and the rank may be unknown
    STEPPING = auto()  # the schedule decides what is observed
    STOPPED = auto()  # by a fault, a failed write or --ranks: the hooks only pass calls on
    CLOSED = auto()  # nothing of ours is left in the program


_RECORDING = (State.STEPPING, State.STARTING)


class Session:
    def __init__(
        self,
        settings: Settings,
        startup_ns: int = 0,
        plan: Plan | None = None,
        on_window: WindowHandler | None = None,
        keep_if_idle: bool = True,
        *,
        adopt_older_tensors: bool = False,
        make_observer: Callable[[Settings, Rows, ProcessMeta], Observer] = open_observer,
        make_parts: Sequence[PartMaker] = PARTS,
        clock: Clock = perf_counter_ns,
    ) -> None:
        """`startup_ns` is how long the program has run already.

        Without `keep_if_idle`, a process that runs no operator leaves nothing behind.
        """
        self.state = State.STARTING
        self.settings = settings
        self.meta = meta = describe.new_meta(settings, "main")
        meta.rank, meta.world_size = job.rank_from_environment() or (None, None)
        self._on_window = on_window
        self._keep_if_idle = keep_if_idle
        self._clock = clock
        self._busy = False  # in a call that changes the steps
        self._steps_seen = self._steps_polled = self._next_poll_ns = 0
        self._stopped_at = 0  # the step count when --stop-after last struck
        self._script_end_ns = 0
        self._rows = Rows()
        self._parts = Parts()
        self._observer = make_observer(settings, self._rows, meta)
        self._undoings: list[Callable[[], None]] = []
        # Our own set-up, which may include a build, is not the program's start-up.
        meta.start_ns = clock() - startup_ns
        try:
            self._assemble(plan, make_parts)
            self._steps.switch_observer()
            if adopt_older_tensors and self._census:
                self.guarded(self._census.adopt_older_tensors)()
        except BaseException:
            self.close()
            raise
        self._steps.start_ns = now_ns = clock()
        meta.start_ns = now_ns - startup_ns
        self._plan_poll(now_ns)

    def _assemble(self, plan: Plan | None, make_parts: Sequence[PartMaker]) -> None:
        settings, meta, rows, clock = self.settings, self.meta, self._rows, self._clock
        observer, parts = self._observer, self._parts
        self.sink = sink = Sink(settings.out, meta, observer, rows, parts.before_write)
        self._captures = CaptureWatch(settings.out)
        lines = settings.compile_lines and settings.stacks
        compiles = CompileWatch(observer, rows, meta.epoch_offset_ns, lines)
        self._undoings.append(compiles.remove)
        no_summary_follows = self._on_window is not None
        self._steps = steps = StepKeeper(
            observer, rows, parts, clock, settings.schedule, plan, compiles.poll, no_summary_follows
        )

        workers = WorkerLink(settings, meta)
        parts.attach(workers)
        tick = self.guarded(functools.partial(tell, parts.tick))
        self._upkeep = upkeep = Upkeep(settings, sink, observer, rows, steps, workers, clock, tick)
        upkeep.worth_writing = self._keep_if_idle
        parts.attach(upkeep)

        optimizers = Optimizers()
        self._census = census = Census(observer, rows, optimizers) if settings.memory else None
        starts = WorkerStarts(rows, observer, workers.first_batch_ns)
        notes = RecordingNotes(
            meta, rows, observer, steps, census, clock, self._between_steps, starts
        )
        notes.phases_named(settings.phases or ())
        self.loop = Loop(steps, notes, optimizers, clock)
        hooks = LoopHooks(self.loop, self._alone, self.guarded, settings.step_at)
        self._undoings.append(hooks.remove)

        requests = steps.request_window, upkeep.flush_soon, hooks.graph_replayed, self.guarded
        context = PartContext(settings, meta, sink.folder, rows, observer, clock, *requests)
        for make in make_parts:
            if part := make(context):
                parts.attach(part)

    @property
    def steps_ended(self) -> int:
        return self._steps.closed

    def guarded(self, action: Callable[P, None]) -> Callable[P, None]:
        """For the program's threads. Our fault ends the recording; its exception passes through."""

        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            if self.state in _RECORDING:
                try:
                    action(*args, **kwargs)
                except BaseException as error:
                    if from_program(error):
                        raise
                    self._stop_after_fault(error)

        return call

    def _alone(self, action: Callable[..., None]) -> Callable[..., None]:
        """As `guarded`, for what changes the steps.

        A call from a signal's handler or another thread meanwhile is passed over. It must not
        wait, since that handler may itself be waiting for that thread.
        """

        def call(*args: object) -> None:
            if self.state in _RECORDING and not self._busy:
                try:
                    self._busy = True
                    action(*args)
                except BaseException as error:
                    if from_program(error):
                        self._recover()
                        raise
                    self._stop_after_fault(error)
                finally:
                    self._busy = False

        return call

    def end_step(self) -> None:
        if not self.settings.step_at:
            self._alone(self.loop.end_step)()

    def begin_step(self, stage: str | None) -> None:
        if not self.settings.step_at:
            self._alone(self.loop.begin_step)(stage)

    # Endings

    def note_script_end(self) -> None:
        """The program's threads are done. What follows is the interpreter's shutdown."""
        self._script_end_ns = self._clock()
        self.guarded(self._steps.may_end)(self._script_end_ns)

    def finish(self, error: BaseException | None, only_with_steps: bool = False) -> None:
        try:
            if only_with_steps and not self._steps.closed:
                self._discard()
            self.guarded(self._write_ending)(None if isinstance(error, SystemExit) else error)
            if self.state is State.STOPPED:  # the writer's thread may not have had its turn
                self.sink.flush(only_with_operators=not self._upkeep.worth_writing)
        finally:
            self.sink.close()
            self.close()

    def close(self, forked: bool = False) -> None:
        """Leave the program, without writing."""
        self.state = State.CLOSED
        if self.meta.recorder == "portable" or cuda_is_awake():
            note_kineto_use()
        try:
            while self._undoings:
                self._undoings.pop()()
            self._parts.detach(forked)
        except BaseException:  # one that is cut short must not leave the others in place
            self.close(forked)
            raise
        self._observer.close()

    def _write_ending(self, error: BaseException | None) -> None:
        now_ns = self._clock()
        # Unless an exit handler has gone on stepping.
        end_ns = self._script_end_ns if self._script_end_ns > self._steps.start_ns else now_ns
        if error is not None:
            self.meta.error = failures.describe(error)
            if failures.is_out_of_memory(error):
                whole = self.meta.ledger == "whole"
                failures.note_out_of_memory(error, end_ns, self._observer, self._rows, whole)
        self.loop.finish(end_ns, failed=error is not None)
        if self._census and (error is not None or not self._steps.closed):
            self._census.take(end_ns)
        if self.settings.step_at and not self._steps.closed:
            self._rows.note(
                "step-at-unreached",
                f"The program never finished the statement at {self.settings.step_at}, so it has "
                "no steps. Name a line that the loop runs at every step, outside compiled code.",
            )
        self.meta.stepped = self._steps.closed > 0
        idle = not self._keep_if_idle and not self._steps.closed
        self._steps.finish(end_ns, now_ns, error)
        self._observer.catch_up()
        self._note_rank()
        if not self.settings.records_rank(self.meta.rank):
            self._discard()
            return
        self._hand_over_windows()
        describe.add_torch_state(self.meta)
        self.meta.end_ns = now_ns
        self.sink.flush(only_with_operators=idle, last=True)

    def _recover(self) -> None:
        """The program's exception has left our work half done. It costs the open step."""
        try:
            if self.state in _RECORDING:
                self.loop.forget_open_step()
                self._steps.recover()
                self._steps.switch_observer()
        except Exception as error:
            pass_on(error)
            self._stop_after_fault(error)

    def _stop_after_fault(self, error: BaseException) -> None:
        if self.state is State.CLOSED:  # by a signal's handler, in the middle of our work
            return
        self._rows.note(
            "recorder-failed",
            f"recording has stopped after a fault in torchblame ({failures.describe(error)}). "
            "Training goes on, and what was recorded can be read.",
            aloud=True,
        )
        self._upkeep.flush_soon()
        self._stop()

    def _stop(self) -> None:
        """The hooks stay until the end, since torch may be looping over them now."""
        if self.state in _RECORDING:
            self.state = State.STOPPED
            try:
                self._steps.halt()
                tell(self._parts.recording_stopped)
            except Exception as error:  # the part at fault may fail again
                pass_on(error)

    def _discard(self) -> None:
        self._stop()
        self.sink.close()
        shutil.rmtree(self.sink.folder, ignore_errors=True)

    # Between two stretches of the program

    def _between_steps(self, paused_ns: int) -> None:
        """Do what is due, and hand back the thread. The program has waited since `paused_ns`."""
        steps = self._steps
        step_ended = steps.closed != self._steps_seen
        if step_ended:
            if self.state is State.STARTING:
                self._end_startup()
            self._steps_seen = steps.closed
            if self._census:
                self._census.taken_in_step = 0
            if paused_ns >= self._next_poll_ns:
                self._poll(paused_ns)
        if self.state not in _RECORDING:
            return
        steps.switch_observer()
        if steps.finished_windows:
            self._hand_over_windows()
        now_ns = self._clock()
        if steps.start_ns >= paused_ns:
            steps.start_ns = now_ns
        elif steps.capture is Capture.OFF or steps.capture_since_ns > steps.start_ns:
            steps.start_ns += now_ns - paused_ns  # found late, and with no events to mark our work
        elif now_ns - paused_ns > _OWN_WORK_NOTED_NS:
            name = self._observer.name("torchblame")
            span = (steps.thread, SpanKind.OWN, name, paused_ns, now_ns - paused_ns, NONE, NONE)
            self._rows["spans"].append(span)
        if step_ended and self.settings.stop_after:
            self._stop_program_after(self.settings.stop_after)

    def _stop_program_after(self, wanted: int) -> None:
        """As `sys.exit()` would, so that its `finally` blocks and exit handlers run."""
        plans = self._steps.plans
        counted = (TRAIN,) if self.loop.optimizer_exists else (TRAIN, PREDICT, DECODE, "test")
        done = max(plans[stage].step for stage in counted)
        if done >= wanted and done > self._stopped_at:  # again, if the program has caught it
            self._stopped_at = done
            self.loop.forget_open_step()
            self._steps.reopen(None, self._clock())
            if not self.meta.rank:
                say(f"stopping the program after {done} steps (--stop-after)")
            raise SystemExit(0)

    def _end_startup(self) -> None:
        self.meta.stepped = True
        describe.add_torch_state(self.meta)
        self._observer.end_startup()
        self._note_rank()
        if self.settings.records_rank(self.meta.rank):
            self._upkeep.worth_writing = True
            self.state = State.STEPPING
        else:
            self._discard()

    def _poll(self, now_ns: int) -> None:
        """What need not be looked at after every step."""
        if self.sink.failed:
            self._stop()
            return
        steps = self._steps
        self._note_rank()
        if self._captures.has_request():
            plan = steps.plans[TRAIN if steps.plans[TRAIN].step else steps.stage or TRAIN]
            steps_per_poll = self._steps_seen - self._steps_polled
            several_ranks = (self.meta.world_size or 1) > 1
            if asked := self._captures.answer(plan.step, steps_per_poll, several_ranks):
                plan.capture(asked)
        self._plan_poll(now_ns)

    def _plan_poll(self, now_ns: int) -> None:
        self._next_poll_ns, self._steps_polled = now_ns + POLL_NS, self._steps_seen
        self._steps.short_way_until_ns = 0 if self.settings.stop_after else self._next_poll_ns

    def _hand_over_windows(self) -> None:
        self._upkeep.flush_soon()
        while self._steps.finished_windows:
            window = self._steps.finished_windows.popleft()
            if self._on_window:
                self._on_window(*window)

    def _note_rank(self) -> None:
        if place := job.rank_from_process_group():
            self.meta.rank, self.meta.world_size = place
