"""Makes rows of the events that torch's profilers give."""

import bisect
import functools
import json
from collections.abc import Container, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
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
_UNDESCRIBED = NONE, NONE, NONE

# Shapes, values, and types as Kineto spells them.
Inputs = tuple[Sequence[Sequence[int]], Sequence[Any] | None, Sequence[str] | None]


class ScriptPlace(NamedTuple):
    frames: tuple[str, ...]  # innermost first
    hierarchy: str


class Event(msgspec.Struct, gc=False):  # or the collector would look at thousands in each step
    name: str
    scope: int
    thread: int
    start_ns: int
    end_ns: int
    seq: int
    seq_thread: int  # of a backward node, its forward's; else its own
    inputs: Inputs | None = None
    script: ScriptPlace | None = None
    seq_count: int = 0
    stack: int = NONE


class KnownInputs(dict[str, Inputs]):
    def shared(self, *inputs: Any) -> Inputs:
        """One object for all that are alike, since a step repeats a few operators many times."""
        return self.setdefault(repr(inputs), inputs)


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
    ops = [e for e in events if e.scope != USER_SCOPE]
    if not ops:
        return
    # In columns: thousands of tuples would set off the program's garbage collector.
    kind_of = functools.cache(_kind)
    kinds = [kind_of(e.name, e.scope) for e in ops]
    numbered = [e.seq_count or (e.scope == BACKWARD_SCOPE and e.seq >= 0) for e in ops]
    described = _described(ops, kinds, names)
    columns.add(
        "ops",
        [
            [e.thread for e in ops],
            [names[e.name] for e in ops],
            kinds,
            [e.start_ns for e in ops],
            [e.end_ns - e.start_ns if e.end_ns > e.start_ns else 0 for e in ops],
            [e.stack for e in ops],
            [e.seq if is_so else NONE for e, is_so in zip(ops, numbered, strict=True)],
            [e.seq_count for e in ops],
            [e.seq_thread if is_so else NONE for e, is_so in zip(ops, numbered, strict=True)],
            *(map(itemgetter(place), described) for place in range(3)),
        ],
    )


def _described(
    ops: list[Event], kinds: list[OpKind], names: Mapping[str, int]
) -> list[tuple[int, int, int]]:
    inputs = [e.inputs if k is OpKind.OPERATOR else None for e, k in zip(ops, kinds, strict=True)]
    distinct = dict(zip(map(id, inputs), inputs, strict=True))
    known = {
        address: _describe_inputs(*each, names) if each else _UNDESCRIBED
        for address, each in distinct.items()
    }
    return [known[id(each)] for each in inputs]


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
        NONE if values is None else names[_json([_value(value) for value in values])],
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
