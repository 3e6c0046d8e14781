"""What `torch.utils.checkpoint(module, use_reentrant=False)` does to the lifetimes of blocks.

What a call saved for its backward is dropped, and its input is kept instead. When backward reaches
the call, it runs again until it has made the last of what it saved.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Ints
from torchblame.analysis.model.stages import Kind
from torchblame.analysis.plan.scaling import UNSPLIT_BYTES
from torchblame.analysis.plan.shapes import Call, Shapes, sizes_of
from torchblame.analysis.plan.step import RecordedStep
from torchblame.analysis.plan.timeline import Ticks, Timeline
from torchblame.store.schema import NONE, OpKind


@dataclass(frozen=True)
class ModuleCall:
    """One that has a backward pass. The arrays are rows of `RecordedStep.blocks`."""

    module: int
    callers: tuple[int, ...]
    start_ns: int
    stop_ns: int  # where a recomputation stops
    backward_ns: tuple[int, int]
    inputs: Ints
    saved: Ints
    released_ns: Ints  # of each: a recomputed tensor goes with its node, before the engine's sums
    output: int  # NONE unless it is among `saved`


def find_calls(step: RecordedStep, shapes: Shapes) -> list[ModuleCall]:
    ops = step.ops
    tasks = ops.filter(pl.col("origin") != NONE, op_kind=OpKind.BACKWARD_TASK)
    tasks = tasks.with_columns(made_ns=step.linked.ops["start_ns"].gather(tasks["origin"]))
    made_ns, task_start, task_dur = (
        ints(tasks.sort("made_ns"), column) for column in ("made_ns", "start_ns", "dur_ns")
    )
    nodes = ops.filter(op_kind=OpKind.BACKWARD_NODE)
    node_end = np.sort(np.r_[0, ints(nodes, "start_ns") + ints(nodes, "dur_ns")])
    forward = ops.filter(kind=Kind.FORWARD, parent=NONE)
    op, op_start = ints(forward, "op"), ints(forward, "start_ns")
    op_end = op_start + ints(forward, "dur_ns")
    born, died, size = (ints(step.blocks, column) for column in ("born_ns", "died_ns", "bytes"))
    unlabelled = ints(step.blocks, "role") == NONE
    slack = 0 if step.device == "cpu" else UNSPLIT_BYTES
    calls = []
    for (*callers, module), first, last in _spans(step, forward):
        start_ns, end_ns = int(op_start[first]), int(op_end[last])
        own = slice(*np.searchsorted(made_ns, [start_ns, end_ns]))
        if own.start == own.stop:
            continue
        begins_ns, ends_ns = int(task_start[own].min()), int((task_start + task_dur)[own].max())
        made = np.arange(*np.searchsorted(born, [start_ns, end_ns]))
        made = made[unlabelled[made]]
        saved = made[(died[made] >= begins_ns) & (died[made] <= ends_ns)]
        makers = np.searchsorted(op_start, born[made], "right") - 1

        # The output is the first large block that the last operator to leave any has left.
        left = died[made] > end_ns
        results = made[left & (makers == makers[left].max(initial=NONE))]
        results = results[size[results] * 2 >= size[results].max(initial=0)]
        is_saved = len(results) and np.isin(results, saved).all()
        stop_ns = int(op_end[makers[np.isin(made, saved)].max()]) if len(saved) else start_ns

        older = np.flatnonzero(died[: np.searchsorted(born, start_ns)] > start_ns)
        older = older[unlabelled[older]]
        used = (shapes.calls[each] for each in op[first : last + 1].tolist())
        taken = next(filter(None, (_activations(shapes, call) for call in used)), set())
        inputs = [older[(size[older] >= s) & (size[older] <= s + slack)][-1:] for s in taken]
        calls.append(
            ModuleCall(
                module,
                tuple(callers),
                start_ns,
                stop_ns,
                (begins_ns, ends_ns),
                np.concatenate(inputs) if inputs else older[-1:],
                saved,
                node_end[np.searchsorted(node_end, died[saved], "right") - 1],
                int(results[0]) if is_saved else NONE,
            )
        )
    return sorted(calls, key=lambda call: (call.start_ns, len(call.callers)))


def _activations(shapes: Shapes, call: Call) -> set[int]:
    return sizes_of(tensor for tensor in call.tensors if shapes.carries_batch(tensor.shape))


def _spans(step: RecordedStep, forward: pl.DataFrame) -> list[tuple[tuple[int, ...], int, int]]:
    """Each call's module after those that it was called from, and its first and last operator."""
    linked = step.linked
    parents, modules = linked.stacks["parent"].to_list(), linked.stacks["module"].to_list()

    @functools.cache
    def chain(stack: int) -> tuple[int, ...]:
        found = []
        while stack != NONE and modules[stack] != NONE:
            found.append(modules[stack])
            stack = parents[stack]
        return tuple(dict.fromkeys(reversed(found)))

    entries = linked.table("module_calls")
    entries = entries.filter(pl.col("time_ns").is_between(step.start_ns, step.end_ns))
    entered = linked.with_lines(entries).sort("time_ns").select("time_ns", "module").rows()[::-1]
    number: dict[int, int] = defaultdict(int)
    spans: dict[tuple[tuple[int, ...], int], list[int]] = {}
    for index, (stack, start_ns) in enumerate(forward.select("stack", "start_ns").iter_rows()):
        while entered and entered[-1][0] <= start_ns:
            number[entered.pop()[1]] += 1
        for depth, module in enumerate(chain(stack), 1):
            spans.setdefault((chain(stack)[:depth], number[module]), [index, index])[1] = index
    return [(path, first, last) for (path, _), (first, last) in spans.items()]


def outermost(calls: Iterable[ModuleCall], modules: Iterable[int]) -> list[ModuleCall]:
    chosen = set(modules)
    return [c for c in calls if c.module in chosen and chosen.isdisjoint(c.callers)]


def with_checkpoints(plain: Timeline, ticks: Ticks, calls: Iterable[ModuleCall]) -> Timeline:
    born, died = plain.born, plain.died.copy()
    again: list[tuple[Ints, Ints, Ints]] = []
    # In the order of forward, so that a block which one call drops, a later one can keep.
    for call in calls:
        first, stop = ticks.of(call.start_ns), ticks.of(call.stop_ns)
        begins, ends = (ticks.of(time_ns) + 1 for time_ns in call.backward_ns)
        died[call.saved] = born[call.saved]
        if call.output != NONE:
            died[call.output] = begins
        died[call.inputs] = np.maximum(died[call.inputs], ends - 1)

        made = np.arange(*np.searchsorted(born, [first, stop], "right"))
        made = np.union1d(made, call.saved)
        reborn, freed = (
            begins + (at[made].clip(max=stop + ticks.room) - first) // ticks.room
            for at in (born, plain.died)
        )
        released = ticks.of(call.released_ns) + ticks.room - 1
        freed[np.searchsorted(made, call.saved)] = released
        again.append((made, reborn, freed))
    columns = zip((plain.block, born, died), *again, strict=True)
    block, born, died = map(np.concatenate, columns)
    return Timeline(block, born, died, np.arange(len(block)) >= len(plain.block))
