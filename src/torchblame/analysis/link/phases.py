"""Divides each thread's time into data, forward, backward, optimizer and other."""

from dataclasses import dataclass

import numpy as np

from torchblame.analysis.link.backward import Backward
from torchblame.analysis.link.events import REGION_NAME, Events
from torchblame.analysis.link.function_phases import function_phases
from torchblame.analysis.link.steps import Steps
from torchblame.analysis.model.intervals import (
    Flags,
    Intervals,
    Ints,
    at,
    concat,
    distinct,
    in_order,
    look_up,
    union,
)
from torchblame.analysis.model.stages import Phase
from torchblame.store.schema import NONE, SpanKind

_OPTIMIZER_SPANS = ("Optimizer.step#", "Optimizer.zero_grad#")
# DDP copies the reduced gradients back after the last task, still inside `.backward()`.
_BACKWARD_OPS = ("torch.distributed.ddp.reducer::copy_bucket_to_grad",)


@dataclass
class Phases:
    """`phase[i]` holds from `edges[i]` to the next edge."""

    edges: Ints
    phase: Ints

    def at(self, places: Ints) -> Ints:
        return look_up(self.edges, self.phase, places, int(Phase.OTHER))


def engine_work(events: Events, backward: Backward, loop_thread: int) -> Intervals:
    """The work of autograd's own threads, moved onto the loop's thread, which waits for it."""
    axis = events.axis
    tasks = backward.busy.pick(backward.on_engine[events.parent < 0])
    return union(Intervals(*(axis.place(loop_thread, axis.time(edge)) for edge in tasks)))


def find_phases(
    events: Events, backward: Backward, steps: Steps, python: Intervals, python_stack: Ints
) -> Phases:
    """`python` is what is known of the time between operators."""
    if events.meta.role == "worker":
        return Phases(np.zeros(1, dtype=np.int64), np.array([int(Phase.DATA)]))
    ops, spans, top = events.ops, events.spans, events.parent < 0
    by_function = _by_function(events, backward, steps, python, python_stack)
    data = spans.when.pick(events.spans_of(SpanKind.FETCH))
    optimizer = concat(
        spans.when.pick(events.named(spans, *_OPTIMIZER_SPANS)), _compiled_optimizers(events)
    )
    apart = ops.when.pick(events.op_kind == NONE)
    functions = [when for _, when in by_function]
    marks = np.concatenate([when.edges() for when in (data, optimizer, *functions)])

    in_pass = (backward.task >= 0) | backward.on_engine | events.named(ops, *_BACKWARD_OPS)
    in_pass |= at(events.stacks.in_backward_call, ops.stack, False)
    waits = at(events.stacks.in_backward_call, python_stack, False)
    passes = concat(
        ops.when.pick(backward.is_task | (in_pass & top)),
        python.pick(waits),
        engine_work(events, backward, steps.loop_thread),
    )
    between = [ops.when.start[top & ~in_pass], python.start[~waits & (python_stack >= 0)]]
    passes = union(_runs(events, steps, passes, np.concatenate([marks, *between])))

    taken = union(data, optimizer, *functions)
    forward = concat(
        ops.when.pick(_forward_ops(events, backward, steps, taken) & ~in_pass),
        python.pick((at(events.stacks.module_depth, python_stack) > 0) & ~waits),
        events.calls.when,
    )
    forward = _runs(events, steps, forward, np.concatenate([marks, passes.edges()]))

    # An optimizer's own work starts once its closure has run the first forward and backward.
    first_pass = np.searchsorted(passes.start, optimizer.start)
    closure_end = np.r_[passes.end, np.iinfo(np.int64).max][first_pass]
    has_closure = closure_end <= optimizer.end
    layers = [
        (Phase.OPTIMIZER, Intervals(closure_end, optimizer.end).pick(has_closure)),
        (Phase.FORWARD, forward),
        (Phase.BACKWARD, passes),
        (Phase.OPTIMIZER, optimizer.pick(~has_closure)),
        (Phase.DATA, data),
        *by_function,
        (Phase.OTHER, apart),
    ]
    edges = distinct(np.concatenate([layer.edges() for _, layer in layers]))
    phase = np.full(len(edges), int(Phase.OTHER))
    for value, layer in layers:
        phase[union(layer).covering(edges) >= 0] = value
    return Phases(edges, phase)


def _by_function(
    events: Events, backward: Backward, steps: Steps, python: Intervals, python_stack: Ints
) -> list[tuple[Phase, Intervals]]:
    """The time under functions that have a phase of their own."""
    phases = function_phases(events, events.ops.stack[backward.builds_graph])
    top = (events.parent < 0) & (events.op_kind != NONE)
    seen = concat(events.ops.when.pick(top), python)
    stack = np.r_[events.ops.stack[top], python_stack]
    phase = at(phases, stack)
    found = []
    for value in np.unique(phase[phase >= 0]).tolist():
        others = seen.start[(phase != value) & (stack >= 0)]
        found.append((Phase(value), _runs(events, steps, seen.pick(phase == value), others)))
    return found


def _compiled_optimizers(events: Events) -> Intervals:
    """torch.compile drops the range around `step`; its region is called by torch's wrapper."""
    wrapped = at(events.stacks.frames_where("wraps_optimizer"), events.ops.stack, False)
    return events.ops.when.pick(wrapped & events.named(events.ops, REGION_NAME))


def _forward_ops(events: Events, backward: Backward, steps: Steps, taken: Intervals) -> Flags:
    """Top-level operators in a module or building a graph; in a step with neither, all."""
    ops = events.ops
    top = np.flatnonzero(events.parent < 0)
    # Operators are sorted, so each one's top-level ancestor is the last top-level one so far.
    builders = top[np.searchsorted(top, np.flatnonzero(backward.builds_graph), "right") - 1]
    forward = np.zeros(len(events.parent), dtype=bool)
    forward[builders] = True
    forward[top] |= at(events.stacks.module_depth, ops.stack[top]) > 0

    free = top[(taken.covering(ops.when.start[top]) < 0) & (events.op_kind[top] != NONE)]
    step = steps.at(events.axis.time(ops.when.start[free]))
    forward[free[~np.isin(step, step[forward[free] | backward.is_task[free]])]] = True
    return forward


def _runs(events: Events, steps: Steps, evidence: Intervals, barriers: Ints) -> Intervals:
    """Join neighbouring intervals, unless a barrier, a step's end or a thread's lies between."""
    start, end = in_order(evidence)
    if not len(start):
        return evidence
    sides = (
        np.searchsorted(np.sort(barriers), start, "right"),
        steps.at(events.axis.time(start)),
        events.axis.thread(start),
    )
    first = np.flatnonzero(np.r_[True, np.any([np.diff(side) != 0 for side in sides], axis=0)])
    return Intervals(start[first], np.maximum.reduceat(end, first))
