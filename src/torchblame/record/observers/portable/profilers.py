"""One run of a torch profiler on one thread, from its start to its events.

Kineto has memory addresses and device activity, but a process has only one, and it is not safe in
a forked child. The legacy profiler has operators alone, and any number of threads may each run it.
"""

import sys
import threading
from dataclasses import dataclass, field
from itertools import compress
from operator import add, attrgetter, not_
from time import perf_counter_ns
from typing import Any

from torch._C._profiler import ProfilerActivity, ProfilerState, _EventType, _RecordFunctionFast

from torchblame.record.device.kineto import control
from torchblame.record.device.kineto.activity import is_from_torch
from torchblame.record.device.kineto.clock import PROBE, Clock, send_probes
from torchblame.record.device.kineto.memory import allocation_events
from torchblame.record.observers.portable.operators import (
    BACKWARD_SCOPE,
    SCRIPT_SCOPE,
    Event,
    KnownInputs,
    ScriptPlace,
)
from torchblame.record.observers.portable.script import module_hierarchies, realign

HAS_LEGACY = hasattr(control.autograd, "_enable_profiler_legacy")
_ROOT = "torchblame::run"
_INPUTS = "shapes", "concrete_inputs", "dtypes"
_USUAL = "aten::", "autograd::", "[memory]"  # whose names spare us asking what they are
_START = attrgetter("start_ns")
# The range around the run of Kineto, which ends with its last reference. It is kept here, for an
# exception that holds on to an unfinished run must not keep it open past that run.
_open_root: list[Any] = []


def end_root() -> None:
    _open_root.clear()


def stop_whatever_runs() -> None:
    """After a start or a stop that was cut short, on this thread."""
    kind = control.autograd._profiler_type().name
    if kind == "KINETO":
        end_root()
        control.stop_kineto()
    elif kind == "LEGACY":
        control.drop_profiler()


@dataclass
class Harvest:
    events: list[Event]  # in order of start
    clock: Clock
    cut_an_operator: bool = False
    threads: dict[int, int] = field(default_factory=dict)
    allocations: list[Any] = field(default_factory=list)
    everything: list[Any] = field(default_factory=list)  # Kineto's events, with the device's


class LegacyRun:
    def __init__(self, shapes: bool) -> None:
        self.shapes, self._inputs = shapes, KnownInputs()
        self.start_ns = perf_counter_ns()
        control.autograd._enable_profiler_legacy(control.configure(ProfilerState.CPU, shapes))
        self._readings = send_probes()

    def finish(self) -> Harvest:
        self._readings += send_probes()
        lists = control.autograd._disable_profiler_legacy()
        own = next(marks for marks in lists if marks and marks[0].kind() == "mark")
        origin, thread = own[0], threading.get_native_id()
        events, probes, begun = [], [], {}
        for marks in lists:
            # It has only torch's own number for a thread that works for this one.
            for mark in marks:
                if mark.kind() == "push":
                    begun[mark.handle()] = mark, thread if marks is own else mark.thread_id()
        for mark in (mark for marks in lists for mark in marks):
            if mark.kind() == "pop" and mark.handle() in begun:
                start, runner = begun.pop(mark.handle())
                when = [round(origin.cpu_elapsed_us(edge) * 1000) for edge in (start, mark)]
                if start.name() == PROBE:
                    probes.append((when[0], when[1]))
                else:
                    events.append(self._event(start, runner, *when))
        clock = Clock.from_probes(probes, self._readings)
        for event in events:
            event.start_ns, event.end_ns = clock(event.start_ns), clock(event.end_ns)
        return Harvest(sorted(events, key=_START), clock, cut_an_operator=bool(begun))

    def _event(self, mark: Any, thread: int, start_ns: int, end_ns: int) -> Event:
        scope = mark.scope()
        numbering = mark.fwd_thread_id() if scope == BACKWARD_SCOPE else mark.thread_id()
        event = Event(mark.name(), scope, thread, start_ns, end_ns, mark.sequence_nr(), numbering)
        event.inputs = self._inputs.shared(mark.shapes(), None, None) if self.shapes else None
        return event


class KinetoRun:
    def __init__(self, shapes: bool, memory: bool, script_frames: bool, with_device: bool) -> None:
        self.with_device = with_device
        self.script_frames = script_frames
        self.shapes, self._memory = shapes, memory
        self.start_ns = perf_counter_ns()
        hook = sys.getprofile()
        config = control.configure(ProfilerState.KINETO, shapes, memory, script_frames, with_device)
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        control.start_kineto(config, set(activities[: 1 + with_device]))
        if script_frames:
            # They come with a tracer of Python calls on every thread, which is not wanted.
            getattr(sys, "_setprofileallthreads", sys.setprofile)(None)
            sys.setprofile(hook)
        # The tree of events leaves out a device's allocations unless they have a parent.
        _open_root[:] = [_RecordFunctionFast(_ROOT)]
        _open_root[0].__enter__()
        self._readings = send_probes()

    def finish(self) -> Harvest:
        self._readings += send_probes()
        hook: Any = sys.getprofile()
        end_root()
        result = control.stop_kineto()
        if self.script_frames and hook is not None:
            # Stopping that tracer has taken the program's profiler away.
            sys.setprofile(hook) if callable(hook) else hook.enable()

        everything = result.events()
        given = list(filter(is_from_torch, everything)) if self.with_device else everything
        # Not memory, nor Python. An allocation outside any operator still needs its thread known.
        is_range = _column("correlation_id", given)
        ranges, others = list(compress(given, is_range)), list(compress(given, map(not_, is_range)))
        names = _column("name", ranges)
        sent = [event for event, name in zip(ranges, names, strict=True) if name == PROBE]
        probes = sorted((e.start_ns(), e.start_ns() + e.duration_ns()) for e in sent)
        clock = Clock.from_probes(probes, self._readings)
        harvest = Harvest([], clock, _ends_inside_operator(result, len(probes)))
        harvest.everything = everything

        numbers = _column("start_thread_id", ranges)
        examples = dict(
            zip(numbers + _column("start_thread_id", others), ranges + others, strict=True)
        )
        # In a forked child, an older Kineto still knows this thread by its id in the parent.
        true_ids = {event.device_resource_id(): threading.get_native_id() for event in sent}
        for number, event in examples.items():
            known_as = event.device_resource_id()
            harvest.threads[number] = true_ids.get(known_as, known_as)

        events = self._events(ranges, names, numbers, harvest)
        in_script = self.script_frames and any(event.scope == SCRIPT_SCOPE for event in events)
        if in_script:
            hierarchies = module_hierarchies(result)
            for made, event in zip(events, ranges, strict=True):
                hierarchy = hierarchies.get(event.correlation_id(), "")
                made.script = ScriptPlace(tuple(event.stack()), hierarchy)
        events.sort(key=_START)
        for thread in set(harvest.threads.values()) if in_script else ():
            realign([event for event in events if event.thread == thread])
        harvest.events = [event for event in events if event.name not in (PROBE, _ROOT)]
        harvest.allocations = allocation_events(result) if self._memory else []
        return harvest

    def _events(
        self, given: list[Any], names: list[str], numbers: list[int], harvest: Harvest
    ) -> list[Event]:
        """`numbers` are torch's own for their threads."""
        scopes, starts = _column("scope", given), _column("start_ns", given)
        ends = map(add, starts, _column("duration_ns", given))
        numbering = [
            event.fwd_thread_id() if scope == BACKWARD_SCOPE else number
            for event, scope, number in zip(given, scopes, numbers, strict=True)
        ]
        threads, when = (
            map(harvest.threads.__getitem__, numbers),
            map(harvest.clock.of_all, (starts, ends)),
        )
        asked = [map(getattr(control.autograd._KinetoEvent, name), given) for name in _INPUTS]
        inputs = [map(KnownInputs().shared, *asked)] if self.shapes else []
        columns: list[Any] = [
            names,
            scopes,
            threads,
            *when,
            _column("sequence_nr", given),
            numbering,
            *inputs,
        ]
        return list(map(Event, *columns))


def _column(method: str, events: list[Any]) -> list[Any]:
    """A step has thousands of events, and a loop in Python would cost more than it did."""
    return list(map(getattr(control.autograd._KinetoEvent, method), events))


def _ends_inside_operator(result: Any, probes_sent: int) -> bool:
    """Whether a probe has an operator or a range around it, and so is not at the tree's top."""
    found, pending = 0, list(result.experimental_event_tree())
    while pending and found < probes_sent:
        event = pending.pop()
        if (name := event.name) == PROBE:
            found += 1
        elif not name.startswith(_USUAL) and (name == _ROOT or event.tag != _EventType.TorchOp):
            pending += event.children
    return found < probes_sent
