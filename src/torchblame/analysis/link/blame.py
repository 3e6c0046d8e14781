"""Decides which stack pays for what a thread does inside or outside an operator."""

import functools
from typing import NamedTuple

import numpy as np
import polars as pl

from torchblame.analysis.link.backward import Backward
from torchblame.analysis.link.compiled import Compiled
from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.link.script_graphs import ScriptGraphs
from torchblame.analysis.model.frames import Author
from torchblame.analysis.model.intervals import Flags, Ints, at
from torchblame.analysis.model.stages import Kind
from torchblame.store.schema import NONE, SpanKind


class Blamed(NamedTuple):
    stack: Ints
    owner: Ints
    kind: Ints


def _gradient_reductions(events: Events, backward: Backward) -> Flags:
    """DDP reduces a bucket when its last gradient comes, which is no fault of that layer's.

    These operators stay on the call of `backward`.
    """
    collectives = events.named(events.ops, "c10d::", "record_param_comms")
    reduces: Flags = (events.enclosing(collectives) >= 0) & (backward.task >= 0)
    return reduces & ~backward.in_node


class Blame:
    def __init__(
        self,
        events: Events,
        backward: Backward,
        compiled: Compiled,
        script_graphs: ScriptGraphs,
        loop_thread: int,
        earlier: pl.DataFrame | None,
    ) -> None:
        self._events, self._backward, self._stacks = events, backward, events.stacks
        self._thread = ints(events.ops.rows, "thread")
        self._compiled, self._script_graphs = compiled, script_graphs
        self._in_task = functools.cache(self._stack_in_task)
        span_kind = ints(events.ops.rows, "span_kind")
        self._apart = at(span_kind, events.enclosing(span_kind >= 0))

        # By task. They start as the `.backward()` call, which is where unlinked tasks stay.
        self._task_stack, self._task_owner = events.ops.stack.copy(), self._thread.copy()
        self._blame_loop_for_engine(loop_thread)
        self._call_stack, self._call_owner = self._task_stack.copy(), self._task_owner.copy()
        self._reduces = _gradient_reductions(events, backward)
        if earlier is not None:
            tasks = np.flatnonzero(backward.earlier_origin >= 0)
            origins = earlier[backward.earlier_origin[tasks]]
            self._task_stack[tasks] = ints(origins, "stack")
            self._task_owner[tasks] = ints(origins, "owner")
        self._follow_links()

    def of_ops(self, ops: Ints) -> Blamed:
        return self.of(ops, self._events.ops.stack[ops], self._thread[ops])

    def of(self, op: Ints, own: Ints, thread: Ints) -> Blamed:
        """For work on `thread` with its `own` stack, inside operator `op` (or NONE)."""
        op_stack = self._events.ops.stack
        stack = self._compiled.in_regions(op, own)
        owner, kind = thread.copy(), np.full(len(op), int(Kind.FORWARD))

        # The engine also runs callbacks outside any task, such as the end of DDP's reduction.
        rows = np.flatnonzero(at(self._backward.on_engine, op, False) & (own < 0))
        stack[rows], owner[rows] = self._task_stack[op[rows]], self._task_owner[op[rows]]

        rows = np.flatnonzero(at(self._backward.task, op) >= 0)
        task, inner = self._backward.task[op[rows]], np.where(own[rows] < 0, NONE, stack[rows])
        stack[rows], owner[rows] = self._task_stack[task], self._task_owner[task]
        reduces = self._reduces[op[rows]]
        stack[rows[reduces]] = self._call_stack[task[reduces]]
        owner[rows[reduces]] = self._call_owner[task[reduces]]
        kind[rows] = Kind.BACKWARD
        has_python = (inner != op_stack[task]) & (inner >= 0)
        if has_python.any():
            rows, task = rows[has_python], task[has_python]
            in_node = self._backward.in_node[op[rows]]
            columns = op_stack[task], stack[rows], inner[has_python], in_node
            found = list(map(self._in_task, *(column.tolist() for column in columns)))
            stack[rows], kind[rows] = np.array(found).T

        # A hook or a reduction in the graph's task has found its own line already.
        in_graph = self._script_graphs.stacks_of(op)
        rows = np.flatnonzero(in_graph >= 0)
        is_forward = self._backward.task[op[rows]] < 0
        rows = rows[(is_forward | (kind[rows] == Kind.BACKWARD)) & ~self._reduces[op[rows]]]
        stack[rows] = in_graph[rows]

        apart = at(self._apart, op)
        kind[(apart == SpanKind.COMPILE) | at(self._stacks.in_compiler, own, False)] = Kind.COMPILE
        kind[apart == SpanKind.OWN] = Kind.OWN
        return Blamed(self._compiled.in_graphs(stack, own), owner, kind)

    def _blame_loop_for_engine(self, loop_thread: int) -> None:
        """Autograd's own threads have no stack: the loop's `.backward()` call stands in."""
        events, backward = self._events, self._backward
        tasks = np.flatnonzero(backward.on_engine & (backward.is_task | (backward.task < 0)))
        if not len(tasks):
            return
        when = np.concatenate([events.ops.when.start, events.samples.when.start])
        stack = np.concatenate([events.ops.stack, events.samples.stack])
        calls = at(events.stacks.in_backward_call, stack, False) & (
            events.axis.thread(when) == loop_thread
        )
        order = np.argsort(when[calls])
        places = events.axis.place(loop_thread, events.axis.time(events.ops.when.start[tasks]))
        last_call = at(stack[calls][order], np.searchsorted(when[calls][order], places) - 1)
        traced = events.traced_stack(places)
        self._task_stack[tasks] = np.where(traced >= 0, traced, last_call)
        self._task_owner[tasks] = loop_thread

    def _follow_links(self) -> None:
        """In rounds, since in a double backward or a checkpoint the origin is itself in a task."""
        backward = self._backward
        outer = at(backward.task, self._events.parent[backward.tasks])
        origins = backward.origin[backward.tasks]
        known = (origins >= 0) | (backward.earlier_origin[backward.tasks] >= 0)
        origins = np.where(known, origins, outer)
        tasks, origins = backward.tasks[origins >= 0], origins[origins >= 0]
        waiting = np.zeros(len(backward.task), dtype=bool)
        waiting[tasks] = True
        while (ready := ~at(waiting, backward.task[origins], False)).any():
            blamed, done = self.of_ops(origins[ready]), tasks[ready]
            self._task_stack[done], self._task_owner[done] = blamed.stack, blamed.owner
            waiting[done] = False
            tasks, origins = tasks[~ready], origins[~ready]

    def _stack_in_task(self, task: int, forward: int, own: int, in_node: bool) -> tuple[int, Kind]:
        """For Python that backward runs: a recomputation, a custom Function or a hook."""
        branch = self._stacks.below(task, own)
        frames = [self._stacks.frame(stack) for stack in branch]
        if any(frame.checkpoints for frame in frames):
            return self._recomputed(forward, branch)
        if not in_node and any(frame.author is Author.USER for frame in frames):
            return own, Kind.FORWARD
        return forward, Kind.BACKWARD

    def _recomputed(self, forward: int, branch: list[int]) -> tuple[int, Kind]:
        """Move the checkpointed function's frames to where they hung in the forward pass."""
        stacks = self._stacks
        start = next(i for i, stack in enumerate(branch) if stacks.frame(stack).checkpoints)
        for i in range(start, len(branch)):
            frame = stacks.frame(branch[i])
            if frame.author in (Author.USER, Author.LIBRARY) or stacks.entered[branch[i]] >= 0:
                break
            if frame.checkpoints:
                start = i + 1
        function = branch[start:]
        if any(stacks.frame(stack).starts_backward for stack in function):
            return forward, Kind.BACKWARD  # a reentrant checkpoint starts its inner pass
        bases = [s for s in reversed(stacks.path(forward)) if stacks.frame(s).checkpoints]
        # A reentrant checkpoint called the function from its `Function.forward`, below `forward`.
        bases = stacks.checkpoints_under(forward) + bases
        base = max(bases, key=lambda base: stacks.has_branch(base, function), default=forward)
        return stacks.graft(base, function), Kind.RECOMPUTE
