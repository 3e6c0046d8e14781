"""Makes rows of the events that torch's profilers give."""

import bisect
import functools
import json
from collections.abc import Container, Sequence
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
    ops, spans = [], []
    for event in events:
        name, scope, thread = event.name, event.scope, event.thread
        when = event.start_ns, max(event.end_ns - event.start_ns, 0)
        if scope == USER_SCOPE:
            if name not in followed_ranges:
                spans.append((thread, SpanKind.ANNOTATION, names[name], *when, NONE, NONE))
            continue
        shapes = values = dtypes = NONE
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
            if event.types is not None:
                dtypes = names[_dtypes(tuple(event.types))]
        numbered = event.seq_count or (scope == BACKWARD_SCOPE and event.seq >= 0)
        link = (event.seq, event.seq_count, event.seq_thread) if numbered else (NONE, 0, NONE)
        ops.append((thread, names[name], kind, *when, event.stack, *link, shapes, values, dtypes))
    columns.add_rows("ops", ops)
    columns.add_rows("spans", spans)


def _json(items: Sequence[Any]) -> str:
    return json.dumps(items, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def _dtypes(types: tuple[str, ...]) -> str:
    return _json([tensor_dtype(spelled) for spelled in types])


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
