"""Decides, for each thread, which profiler runs and when it hands its events over."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from time import perf_counter_ns

import torch
from torch.nn import Module

from torchblame.record.device import devices, graphs
from torchblame.record.device.kineto.columns import Columns
from torchblame.record.device.kineto.control import end_stray_trace, in_backward, slot_is_taken
from torchblame.record.device.kineto.rivals import Rivals
from torchblame.record.hooking.shield import from_program
from torchblame.record.observers.portable.catalog import Catalog
from torchblame.record.observers.portable.coverage import Coverage
from torchblame.record.observers.portable.lines import Lines
from torchblame.record.observers.portable.profilers import HAS_LEGACY, KinetoRun
from torchblame.record.observers.portable.runs import Kind, Runs, kind_of
from torchblame.record.observers.portable.shape_risks import ShapeRisks
from torchblame.record.observers.portable.threads import Lane, Lanes, inside_operator
from torchblame.record.observers.portable.tracer import Tracer
from torchblame.record.program.module_names import ModuleNames
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, SpanKind
from torchblame.store.tables import Column

_PULSE_NS, _RETRY_NS, _NEVER = 20_000_000, 200_000, 2**63
# A profiler needs about 1 KB an event when it stops, so a long step is taken in pieces. With the
# device they are larger, because each stop waits for it.
_PIECE_NS, _PIECE_MOVES = 2 * 10**9, 40_000
_DEVICE_PIECE_FACTOR = 10
_OWN_WORK_NOTED_NS = 100_000


class PortableObserver:
    def __init__(self, settings: Settings, rows: Rows, meta: ProcessMeta) -> None:
        self._settings = settings
        self._rows = rows
        self._meta = meta
        self._pid = os.getpid()
        self._catalog = catalog = Catalog()
        self._columns = Columns()
        self._lanes = lanes = Lanes()
        self._loop = lanes.own()
        self._names = ModuleNames(rows)
        self._coverage = Coverage(rows)
        self._runs = Runs(settings, rows, catalog, self._columns, self._names, self._settle_loop)
        self._kernels = self._runs.kernels
        self._tracer = Tracer(catalog, self._runs.ranges, self.module_id, lanes.own, self._attend)
        self._lines = Lines(self._tracer, lanes, self._coverage, self._attend, self._fail)
        self._rivals = Rivals(self._make_way)
        self._shape_risks = ShapeRisks(catalog, self._release_tensors)
        self._observing = self._wants_device = self._failed = self._displaced = False
        self._harvested = False  # since the last step's end
        meta.recorder = "portable"

    def want_shapes(self, wanted: bool) -> None:
        by_default = wanted and self._settings.stacks and not self._shape_risks.seen
        self._runs.shapes = self._settings.shapes or by_default

    def start(self, device: bool) -> bool:
        self._loop = lane = self._lanes.own()
        lane.blocked &= self._observing
        self._observing, self._wants_device = True, device
        self._kernels.open_window()
        if self._rivals.active or (slot_is_taken() and not lane.run and not lane.switching_ns):
            self._coverage.other_profiler()
            self._displaced = True
        elif self._settings.stacks and not self._failed:
            self._lines.start()
            self._meta.lines = "traced" if self._lines.on else self._meta.lines
        self._settle(lane)
        return bool(lane.run and kind_of(lane.run) is Kind.KINETO_WITH_DEVICE)

    def stop(self) -> None:
        self._lines.note_unseen_threads()
        self._observing = False
        self._kernels.close_window()
        self._settle(self._lanes.own())
        for lane in list(self._lanes.values()):
            if lane.run and lane.ident != threading.get_ident():
                lane.due_ns = 0
                self._lines.watch(lane.ident)

    def halt(self) -> None:
        self._observing = False
        for lane in list(self._lanes.values()):
            lane.due_ns = 0

    def end_startup(self) -> None:
        self._runs.expect_older_blocks(self._loop)
        if self._settings.memory and self._loop.run and self._meta.ledger == "none":
            self._coverage.no_memory()

    def end_optimizer_range(self) -> None:
        self._runs.ranges.close_optimizer_ranges()

    def end_step(self, more_to_come: bool) -> bool:
        self._lines.note_unseen_threads()  # they may be gone by the window's end
        lane = self._lanes.own()
        lane.blocked = False
        if more_to_come:
            with_device = lane.run and kind_of(lane.run) is Kind.KINETO_WITH_DEVICE
            lacks_shapes = bool(self._runs.shapes and lane.run and not lane.run.shapes)
            goes_on = with_device and not lacks_shapes and not self._piece_is_full(lane, 1)
            self._settle(lane, restart=not goes_on)
        harvested, self._harvested = self._harvested, False
        return more_to_come and (harvested or not lane.run)

    def lost_events(self) -> bool:
        return False

    def covers(self, start_ns: int, end_ns: int) -> bool:
        self._lines.check()
        return self._coverage.covers(start_ns, end_ns)

    def captured_bytes(self) -> int:
        return self._columns.total_bytes + self._kernels.captured_bytes()

    def memory_level(self) -> tuple[int, int, int] | None:
        return None

    def adopt(self, storage: torch.UntypedStorage) -> None:
        if isinstance(self._loop.run, KinetoRun):
            self._runs.expect_older_blocks(self._loop)
            self._runs.older.adopt(storage)

    def catch_up(self) -> None:
        pass

    def name(self, text: str) -> int:
        return self._catalog.names[text]

    def stack(self) -> int:
        return self._tracer.stack_of(sys._getframe(1)) if self._settings.stacks else NONE

    def child_stack(self, parent: int, file: str, function: str, line: int, module: int) -> int:
        return self._catalog.child(parent, file, function, line, module=module)

    def module_id(self, module: Module) -> int:
        start_ns = perf_counter_ns()
        number = self._names.id_of(module)
        self._note_own_work(start_ns)
        return number

    def modules(self) -> Sequence[tuple[Module, int]]:
        return self._names.live()

    def ignore_this_thread(self) -> None:
        self._lanes.own().ignored = True

    def drain(self) -> Mapping[str, Sequence[Column]]:
        return {**self._columns.take(), **self._catalog.take()}  # ids last

    def close(self) -> None:
        self._observing = False
        self._lines.hooks.close()
        self._rivals.remove()
        self._shape_risks.remove()
        self._runs.entered_ranges.remove()
        self._runs.lose_sight()
        for lane in list(self._lanes.values()):
            if lane.ident == threading.get_ident():
                lane.unhook()
                self._runs.drop(lane)

    def _attend(self) -> None:
        """On any thread, between two of its lines or calls."""
        start_ns, lane = perf_counter_ns(), self._lanes.own()
        if os.getpid() != self._pid or (lane.ignored and self._observing):
            lane.due_ns = _NEVER if lane.ignored else start_ns + _PULSE_NS
            return
        had_run = lane.run
        try:
            if lane is self._loop:
                with_device = had_run and kind_of(had_run) is Kind.KINETO_WITH_DEVICE
                full = self._piece_is_full(lane, _DEVICE_PIECE_FACTOR if with_device else 1)
            else:
                full = bool(had_run and start_ns - had_run.start_ns > _PULSE_NS)
            self._settle(lane, restart=full)
        except Exception as error:
            self._fail(error)
        if lane is self._loop and lane.run is not had_run:
            self._note_own_work(start_ns)

    def _rest(self) -> None:
        """Another thread than the loop's is about to wait or end, perhaps for good."""
        lane = self._lanes.own()
        if not lane.run or lane is self._loop or os.getpid() != self._pid:
            return
        if not in_backward() and not inside_operator():
            try:
                self._runs.harvest(lane, ranges_followed=True)
            except Exception as error:
                self._fail(error)
            lane.due_ns = 0

    def _make_way(self) -> None:
        lane = self._lanes.own()
        if self._observing:
            self._coverage.other_profiler()
        self._displaced = True
        for other in list(self._lanes.values()):
            other.due_ns = 0
        try:
            self._settle(lane)
            for other in list(self._lanes.values()):
                if other is not lane and isinstance(other.run, KinetoRun) and not other.lost_kineto:
                    other.lost_kineto = True
                    self._kernels.end()
                    self._coverage.add_gap(other.run.start_ns)
                    self._coverage.set_blind(True)
                    end_stray_trace()
        except Exception as error:
            self._fail(error)

    def _release_tensors(self) -> None:
        """Go on without shapes for the rest of the step, and let go of the tensors seen so far."""
        self._runs.shapes = False
        lane = self._lanes.own()
        if isinstance(lane.run, KinetoRun) and lane.run.shapes and os.getpid() == self._pid:
            try:
                self._kernels.wait()
                self._settle(lane, restart=True)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        if from_program(error):  # the step may have lost a line or a call
            self._coverage.add_gap(perf_counter_ns() - 1)
            raise error
        if isinstance(error, RecursionError):  # the program is at the limit, and we are beyond
            self._coverage.add_gap(perf_counter_ns() - 1)
            return
        self._failed = True
        self._coverage.set_blind(True)
        self._coverage.fault(error)
        self._lines.stop()
        if not in_backward():
            self._runs.drop(self._lanes.own())

    def _settle_loop(self) -> None:
        if self._lanes.own() is self._loop:
            self._settle(self._loop)

    def _settle(self, lane: Lane, restart: bool = False) -> None:
        """Bring this thread's profiler in line with what is wanted, now or as soon as is safe."""
        if not lane.busy:
            if lane is self._loop:
                self._lines.check()
            try:
                lane.busy = True
                self._lines.hooks.untraced(lambda: self._switch(lane, restart))
            finally:
                lane.busy = False

    def _switch(self, lane: Lane, restart: bool) -> None:
        paused = not self._observing or self._rivals.active or self._failed
        followed = self._lines.on or lane.hooked or lane is not self._loop
        if paused and self._lines.on:
            self._lines.stop()
        wanted = None if paused else self._wanted(lane)
        settled = not in_backward() and not (lane is self._loop and graphs.is_capturing())
        if settled:
            if lane.switching_ns:
                self._coverage.add_gap(lane.switching_ns)
                self._runs.recover(lane, with_kineto=lane is self._loop)
            lane.switching_ns = lane.run.start_ns if lane.run else perf_counter_ns()
            settled = self._switch_profiler(lane, wanted, restart, followed)
            lane.switching_ns = 0
        if paused and (not self._loop.run or self._kernels.is_late):
            self._cut_trails()
            self._runs.ranges.close_all()
        if lane is self._loop:
            self._coverage.set_blind(self._failed or (self._observing and not lane.run))
            if (lane.run or wanted) and not self._lines.on:
                lane.hook_calls(self._attend, None, self._runs.ranges)
        elif lane.run and not lane.hooked:  # something has taken its hook away
            lane.hook_calls(self._attend, self._rest, None)
        if not (lane.run or wanted) or (lane is self._loop and self._lines.on):
            lane.unhook()
        lane.due_ns = perf_counter_ns() + (_PULSE_NS if settled else _RETRY_NS)

    def _switch_profiler(
        self, lane: Lane, wanted: Kind | None, restart: bool, ranges_followed: bool
    ) -> bool:
        """Returns False if it must be tried again at once."""
        if lane.lost_kineto:
            lane.lost_kineto = False
            self._runs.drop(lane)
        if lane.run and (restart or kind_of(lane.run) is not wanted):
            if wanted and inside_operator():
                return False
            if kind_of(lane.run) is Kind.KINETO_WITH_DEVICE and not self._kernels.may_stop():
                if self._kernels.is_late and not self._rivals.active:
                    return True
                self._kernels.wait()
            self._harvest(lane, ranges_followed, goes_on=wanted not in (None, Kind.LEGACY))
        elif restart and not lane.run:
            self._cut_trails()
        if wanted and not lane.run:
            self._begin(lane, wanted)
        return True

    def _wanted(self, lane: Lane) -> Kind | None:
        legacy = Kind.LEGACY if HAS_LEGACY else None
        if lane is not self._loop:
            return legacy if self._lines.on else None
        others = (other.run for other in list(self._lanes.values()) if other is not lane)
        on_gpu = bool(devices.gpus_in_use())
        # Kineto asks the driver for its devices, which fixes CUDA_VISIBLE_DEVICES and bars forks.
        # And its first use decides whether it can ever trace one.
        too_early = not on_gpu and devices.has_gpu()
        if too_early or any(isinstance(run, KinetoRun) for run in others):
            return legacy
        if legacy and (self._meta.role == "worker" or (self._settings.nvtx and on_gpu)):
            return legacy
        with_device = self._wants_device and (self._kernels.running or self._kernels.can_begin())
        return Kind.KINETO_WITH_DEVICE if with_device else Kind.KINETO

    def _begin(self, lane: Lane, kind: Kind) -> None:
        if slot_is_taken() or (lane.blocked and kind is not Kind.LEGACY):
            return
        if lane is not self._loop and not lane.hook_calls(self._attend, self._rest, None):
            self._coverage.uncovered_thread(threading.current_thread().name)
            return
        if self._displaced and lane is self._loop:
            self._displaced = False
            self._runs.entered_ranges.end_for_torch()
        self._runs.begin(lane, kind)
        if kind is not Kind.LEGACY and self._settings.memory:
            self._meta.ledger = "windows"

    def _harvest(self, lane: Lane, ranges_followed: bool, goes_on: bool) -> None:
        followed_memory = isinstance(lane.run, KinetoRun)
        since_ns = lane.run.start_ns if lane.run else 0
        if not self._runs.harvest(lane, ranges_followed):
            self._coverage.add_gap(since_ns)
        if followed_memory and not goes_on:
            self._runs.lose_sight()
        if lane is self._loop:
            self._harvested = True
            self._cut_trails()

    def _cut_trails(self) -> None:
        alive = {thread.ident for thread in threading.enumerate()}
        for lane in list(self._lanes.values()):
            lane.cut(Columns() if lane.ignored else self._columns)
            if not (lane.moves or lane.run or lane.ignored or lane.ident in alive):
                self._lanes.pop(lane.thread, None)

    @staticmethod
    def _piece_is_full(lane: Lane, factor: int) -> bool:
        age_ns = perf_counter_ns() - lane.run.start_ns if lane.run else 0
        moves = len(lane.moves) // 2 + lane.calls_seen
        return age_ns > _PIECE_NS * factor or moves > _PIECE_MOVES * factor

    def _note_own_work(self, start_ns: int) -> None:
        length_ns = perf_counter_ns() - start_ns
        if length_ns > _OWN_WORK_NOTED_NS:
            thread, name = threading.get_native_id(), self.name("torchblame")
            self._rows["spans"].append(
                (thread, SpanKind.OWN, name, start_ns, length_ns, NONE, NONE)
            )
