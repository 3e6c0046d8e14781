"""Begins each thread's profiler, and turns what it has caught into rows."""

import functools
import threading
from collections.abc import Callable
from enum import Enum, auto

import torch

from torchblame.record.device.kernels import KernelCollector
from torchblame.record.device.kineto import control
from torchblame.record.device.kineto.columns import Columns
from torchblame.record.device.kineto.memory import Allocations
from torchblame.record.device.kineto.quiet import LoggedWarnings
from torchblame.record.hooking.shield import pass_on
from torchblame.record.observers.portable import operators, profilers
from torchblame.record.observers.portable.catalog import Catalog
from torchblame.record.observers.portable.older import OlderStorages
from torchblame.record.observers.portable.profilers import KinetoRun, LegacyRun
from torchblame.record.observers.portable.ranges import EnteredRanges, Ranges
from torchblame.record.observers.portable.script import ScriptStacks
from torchblame.record.observers.portable.threads import Lane
from torchblame.record.program.module_names import ModuleNames
from torchblame.record.rows import Rows
from torchblame.record.settings import Settings


class Kind(Enum):
    LEGACY = auto()
    KINETO = auto()
    KINETO_WITH_DEVICE = auto()


def kind_of(run: KinetoRun | LegacyRun) -> Kind:
    if isinstance(run, LegacyRun):
        return Kind.LEGACY
    return Kind.KINETO_WITH_DEVICE if run.with_device else Kind.KINETO


class Runs:
    def __init__(
        self,
        settings: Settings,
        rows: Rows,
        catalog: Catalog,
        columns: Columns,
        names: ModuleNames,
        on_device_done: Callable[[], None],
    ) -> None:
        name = catalog.names.__getitem__
        self.kernels = KernelCollector(settings, rows, name, columns, on_device_done)
        self.ranges = Ranges(rows, name)
        self.entered_ranges = EnteredRanges()
        self.older = OlderStorages(rows, catalog.names["cpu"])
        self.shapes = settings.shapes  # for the runs that begin from now on
        self._settings = settings
        self._catalog = catalog
        self._columns = columns
        self._allocations = Allocations(name, with_cpu=True)
        self._script_stacks = ScriptStacks(catalog, names)
        self._warning = LoggedWarnings()
        self._many_older_blocks = False
        self._kineto_runs = 0
        self._has_seen_script = False
        self._script_frames_work = True

    def expect_older_blocks(self, lane: Lane) -> None:
        self._many_older_blocks = True
        if isinstance(lane.run, KinetoRun) and self._settings.memory:
            self._warning.hold_back()

    def lose_sight(self) -> None:
        self._many_older_blocks = True
        self._allocations.lose_sight()
        self.older.lose_sight()

    def begin(self, lane: Lane, kind: Kind) -> None:
        lane.calls_seen = 0
        if kind is Kind.LEGACY:
            lane.run = LegacyRun(self.shapes)
            return
        older_block = None if self._kineto_runs else torch.UntypedStorage(1, device="cpu")
        lane.run = self._begin_kineto(kind is Kind.KINETO_WITH_DEVICE)
        self._kineto_runs += 1
        if self._settings.memory:
            self._warning.hold_back()
            del older_block  # spends the first warning
            if not self._many_older_blocks:
                self._warning.allow()

    def _begin_kineto(self, with_device: bool) -> KinetoRun:
        settings = self._settings
        frames = settings.stacks and self._has_seen_script and self._script_frames_work
        start = functools.partial(KinetoRun, self.shapes, settings.memory, frames)
        run = self.kernels.begin(lambda: start(with_device=True)) if with_device else None
        return run or start(with_device=False)

    def harvest(self, lane: Lane, ranges_followed: bool) -> bool:
        """Returns False if the run's events are lost."""
        run, lane.run = lane.run, None
        assert run is not None
        if ranges_followed:
            self.ranges.end_for_torch()
        else:
            self.entered_ranges.end_for_torch()
        next_seq = control.autograd._get_sequence_nr()
        try:
            caught = run.finish()
        except RuntimeError as error:
            pass_on(error)
            if not (isinstance(run, KinetoRun) and run.script_frames):
                raise
            self.kernels.end()
            self._script_frames_work = False  # torch's tracer of calls fails on some threads
            return False
        finally:
            if isinstance(run, KinetoRun):
                self._warning.allow()
        lane.blocked = caught.cut_an_operator
        stretch = lane.cut(self._columns)
        compilations, lane.compilations = lane.compilations, []
        events = caught.events
        operators.count_nodes(events, lane.thread, next_seq)
        if compilations:
            events = operators.outside(events, lane.thread, compilations)
        if any(event.scope == operators.SCRIPT_SCOPE for event in events):
            self._has_seen_script = True
            own = [event for event in events if event.thread == lane.thread]
            self._script_stacks.add_to(own, stretch.stack_at)
        allocs = self._allocations.rows(caught.allocations, caught.threads, caught.clock)
        if kind_of(run) is Kind.KINETO_WITH_DEVICE:
            # It ran on between windows, while the device caught up.
            events = [event for event in events if self.kernels.is_in_window(event.start_ns)]
            allocs = [row for row in allocs if self.kernels.is_in_window(row[1])]
            self.kernels.end(caught.everything, caught.clock)
        followed = self.ranges.names if ranges_followed else ()
        operators.add_events(events, followed, self._catalog, self._columns)
        self._columns.add_rows("allocs", allocs)
        return True

    def drop(self, lane: Lane) -> None:
        """Its events are lost, for Kineto is no longer ours to ask."""
        if lane.run and lane.ident == threading.get_ident():
            if isinstance(lane.run, KinetoRun):
                profilers.end_root()
                self.kernels.end()
            lane.run = None
            self._warning.hold_back()  # torch's tracer of calls warns that it was not stopped
            if control.slot_is_taken():
                control.drop_profiler()
            self._warning.allow()

    def recover(self, lane: Lane, with_kineto: bool) -> None:
        """On the lane's thread, whose slot is empty or ours, in any state."""
        lane.run = None
        self.entered_ranges.end_for_torch()
        profilers.stop_whatever_runs()
        if with_kineto:
            self.kernels.end()
            self.lose_sight()
            self._warning.allow()
