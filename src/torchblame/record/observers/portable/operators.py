"""Makes rows of the events that torch's profilers give."""

import bisect
import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch._C._profiler import RecordScope

from torchblame.record.device.kineto.columns import Columns
from torchblame.record.observers.portable.catalog import Catalog
from torchblame.store.dtypes import tensor_dtype
from torchblame.store.schema import NONE, OpKind, SpanKind

BACKWARD_SCOPE = int(RecordScope.BACKWARD_FUNCTION.value)
SCRIPT_SCOPE = int(RecordScope.TORCHSCRIPT_FUNCTION.value)
USER_SCOPE = int(RecordScope.USER_SCOPE.value)

_TASK = "autograd::engine::evaluate_function"
_SCRIPT_NODE = "DifferentiableGraphBackward"
_LONGEST_VALUE_LIST = 16
_UNLINKED, _UNDESCRIBED = (NONE, 0, NONE), (NONE, NONE, NONE)


class ScriptPlace(NamedTuple):
    frames: tuple[str, ...]  # innermost first
    hierarchy: str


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
    types: Sequence[str] | None = None  # as Kineto spells them
    script: ScriptPlace | None = None
    seq_count: int = 0
    stack: int = NONE


def add_events(
    events: list[Event], followed_ranges: Container[str], catalog: Catalog, columns: Columns
) -> None:
    names = catalog.names
    spans = [
        (
            e.thread,
            SpanKind.ANNOTATION,
            names[e.name],
            e.start_ns,
            max(e.end_ns - e.start_ns, 0),
            NONE,
            NONE,
        )
        for e in events
        if e.scope == USER_SCOPE and e.name not in followed_ranges
    ]
    columns.add_rows("spans", spans)
    # A step repeats a few operators many times, so each is worked out once.
    known: dict[tuple[str, int], tuple[int, int]] = {}
    inputs: dict[str, tuple[int, int, int]] = {}
    ops = []
    for e in events:
        if (scope := e.scope) == USER_SCOPE:
            continue
        if (key := (e.name, scope)) not in known:
            known[key] = names[e.name], _kind(*key).value
        name, kind = known[key]
        described = _UNDESCRIBED
        if e.shapes is not None and kind == OpKind.OPERATOR:
            values = e.values and [_value(value) for value in e.values]
            if (text := repr((e.shapes, values, e.types))) not in inputs:
                inputs[text] = _describe_inputs(e.shapes, values, e.types, names)
            described = inputs[text]
        numbered = e.seq_count or (scope == BACKWARD_SCOPE and e.seq >= 0)
        link = (e.seq, e.seq_count, e.seq_thread) if numbered else _UNLINKED
        length_ns = e.end_ns - e.start_ns if e.end_ns > e.start_ns else 0
        ops.append((e.thread, name, kind, e.start_ns, length_ns, e.stack) + link + described)  # noqa: RUF005 - twice as fast
    columns.add_rows("ops", ops)


def _kind(name: str, scope: int) -> OpKind:
    if scope == BACKWARD_SCOPE:
        return OpKind.BACKWARD_NODE
    if scope == SCRIPT_SCOPE:
        return OpKind.SCRIPT_FUNCTION
    return OpKind.BACKWARD_TASK if name.startswith(_TASK) else OpKind.OPERATOR


def _describe_inputs(
    shapes: Sequence[Any],
    values: Sequence[Any] | None,
    types: Sequence[str] | None,
    names: Mapping[str, int],
) -> tuple[int, int, int]:
    return (
        names[_json(shapes)],
        NONE if values is None else names[_json(values)],
        NONE if types is None else names[_json([tensor_dtype(spelled) for spelled in types])],
    )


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
