"""Makes rows of the events that torch's profilers give."""

import bisect
import json
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from torch._C._profiler import RecordScope

from torchblame.record.kineto.columns import Columns
from torchblame.record.portable.catalog import Catalog
from torchblame.store.schema import NONE, FrameKind, OpKind, SpanKind

BACKWARD_SCOPE = int(RecordScope.BACKWARD_FUNCTION.value)
SCRIPT_SCOPE = int(RecordScope.TORCHSCRIPT_FUNCTION.value)
USER_SCOPE = int(RecordScope.USER_SCOPE.value)

_TASK = "autograd::engine::evaluate_function"
_SCRIPT_NODE = "DifferentiableGraphBackward"
_SCRIPT_FRAME = re.compile(r"(.+)\((\d+)\): (.*)")
_LONGEST_VALUE_LIST = 16


@dataclass(slots=True)
class Event:
    name: str
    scope: int
    thread: int
    start_ns: int
    end_ns: int
    seq: int
    seq_thread: int  # of a backward node, its forward's; else its own
    shapes: Sequence[Sequence[int]] | None = None
    values: Sequence[Any] | None = None
    script_frames: Sequence[str] = ()  # innermost first
    seq_count: int = 0
    stack: int = NONE


def add_events(
    events: list[Event], followed_ranges: Container[str], catalog: Catalog, columns: Columns
) -> None:
    names = catalog.names
    ops, spans = [], []
    for event in events:
        name, scope, thread = event.name, event.scope, event.thread
        when = event.start_ns, max(event.end_ns - event.start_ns, 0)
        if scope == USER_SCOPE:
            if name not in followed_ranges:
                spans.append((thread, SpanKind.ANNOTATION, names[name], *when, NONE, NONE))
            continue
        shapes = values = NONE
        if scope == BACKWARD_SCOPE:
            kind = OpKind.BACKWARD_NODE
        elif scope == SCRIPT_SCOPE:
            kind = OpKind.SCRIPT_FUNCTION
        elif name.startswith(_TASK):
            kind = OpKind.BACKWARD_TASK
        else:
            kind = OpKind.OPERATOR
            if event.shapes is not None:
                shapes = names[_json(event.shapes)]
            if event.values is not None:
                values = names[_json([_value(value) for value in event.values])]
        numbered = event.seq_count or (scope == BACKWARD_SCOPE and event.seq >= 0)
        link = (event.seq, event.seq_count, event.seq_thread) if numbered else (NONE, 0, NONE)
        ops.append((thread, names[name], kind, *when, event.stack, *link, shapes, values))
    columns.add_rows("ops", ops)
    columns.add_rows("spans", spans)


def _json(items: Sequence[Any]) -> str:
    return json.dumps(items, separators=(",", ":"))


def _value(value: Any) -> Any:
    """Floats are left out: a learning rate that changes every step would make every row new."""
    if isinstance(value, list) and len(value) <= _LONGEST_VALUE_LIST:
        return [_value(item) for item in value]
    return value if isinstance(value, int) else None


def outside(events: list[Event], thread: int, stretches: list[tuple[int, int]]) -> list[Event]:
    """Leave out this thread's events that start in one of these disjoint stretches."""
    edges = [edge for stretch in sorted(stretches) for edge in stretch]
    return [e for e in events if e.thread != thread or not bisect.bisect(edges, e.start_ns) % 2]


def count_nodes(events: list[Event], thread: int, next_seq: int) -> None:
    """Set `seq_count` on those that made autograd nodes. `events` are in order of start.

    An operator carries the number that the next node will get, whether it makes one or not. So
    the last to carry a number made that node, and all up to the next number seen.
    """
    script_nodes = {(e.seq_thread, e.seq) for e in events if e.name.endswith(_SCRIPT_NODE)}
    latest: dict[int, Event] = {}
    scripts: dict[int, Event] = {}  # the outermost TorchScript call
    for event in events:
        script = scripts.get(event.thread)
        if event.scope == SCRIPT_SCOPE and not (script and event.start_ns < script.end_ns):
            scripts[event.thread] = event
        if event.seq < 0 or event.scope == BACKWARD_SCOPE or event.name.startswith(_TASK):
            continue
        previous = latest.get(event.thread)
        if previous:
            previous.seq_count = max(event.seq - previous.seq, 0)
        # TorchScript makes one node for a whole graph, with no operator, and then runs the graph.
        opens_graph = (event.seq_thread, event.seq - 1) in script_nodes
        if script and opens_graph and not (previous and previous.seq == event.seq):
            if not script.seq_count:
                script.seq, script.seq_thread = event.seq - 1, event.seq_thread
            script.seq_count = event.seq - script.seq
            if previous:
                previous.seq_count = max(previous.seq_count - 1, 0)
        latest[event.thread] = event
    for owner, last in latest.items():
        last.seq_count = max(next_seq - last.seq, 0) if owner == thread else 1


def add_script_stacks(
    events: list[Event], catalog: Catalog, python_stack_at: Callable[[int], int]
) -> None:
    """Hang the TorchScript frames of one thread's events below the Python that called them."""
    known: dict[tuple[int, tuple[str, ...]], int] = {}
    for event in events:
        if event.script_frames and event.scope != SCRIPT_SCOPE:
            key = python_stack_at(event.start_ns), tuple(event.script_frames)
            if key not in known:
                known[key] = _script_stack(catalog, *key)
            event.stack = known[key]


def _script_stack(catalog: Catalog, stack: int, frames: tuple[str, ...]) -> int:
    for text in reversed(frames):
        if frame := _SCRIPT_FRAME.fullmatch(text):
            # The optimised graph of a function has no name of its own.
            function = "forward" if frame[3] == "<forward op>" else frame[3]
            stack = catalog.child(stack, frame[1], function, int(frame[2]), FrameKind.SCRIPT)
    return stack


def realign_script_frames(events: list[Event]) -> None:
    """For one thread's events, in order of start.

    Kineto stores no frames for a backward node but hands one set out for it, so every later event
    gets another's. Of that reading and the plain one, take the one with frames only in TorchScript.
    """
    given = [event.script_frames for event in events]
    following = iter(given)
    shifted = [() if event.scope == BACKWARD_SCOPE else next(following) for event in events]
    inside, end_ns = [], 0
    for event in events:
        inside.append(event.start_ns < end_ns)
        if event.scope == SCRIPT_SCOPE:
            end_ns = max(end_ns, event.end_ns)
    chosen: list[Sequence[str]] = [()] * len(events)
    for reading in (shifted, given):
        if all(within or not frames for within, frames in zip(inside, reading, strict=True)):
            chosen = reading
            break
    for event, frames in zip(events, chosen, strict=True):
        event.script_frames = frames
