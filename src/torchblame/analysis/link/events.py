"""A process's operators, samples and spans as sorted arrays on one `Axis`."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.model.intervals import (
    Axis,
    Flags,
    Intervals,
    Ints,
    at,
    fold_up,
    innermost,
    nest,
    sum_by,
)
from torchblame.analysis.model.stacks import Stacks, gather
from torchblame.store.schema import NONE, OpKind, SpanKind
from torchblame.store.tables import Process

REGION_NAME = "Torch-Compiled Region"


def ints(frame: pl.DataFrame, column: str) -> Ints:
    return frame[column].to_numpy().astype(np.int64, copy=False)


@dataclass
class Timed:
    """Rows of a table, sorted by thread and start."""

    rows: pl.DataFrame
    when: Intervals
    stack: Ints


class Events:
    def __init__(self, process: Process, stacks: Stacks) -> None:
        """It may run beside the linking of another window, so it uses only `stacks.known`."""
        self.meta = process.meta
        self.stacks = stacks
        ops, samples, spans, calls, names = (
            pl.DataFrame(process.tables[name])
            for name in ("ops", "samples", "spans", "module_calls", "names")
        )
        steps = pl.DataFrame(process.tables["steps"].select(["thread", "start_ns", "end_ns"]))
        calls = calls.rename({"time_ns": "start_ns"}).with_columns(dur_ns=pl.lit(0, pl.Int64))
        steps = steps.with_columns(dur_ns=pl.col("end_ns") - pl.col("start_ns"))
        self.axis = self._axis([ops, samples, spans, calls, steps])
        self.names = names_by_id(names)
        self.samples = self._timed(samples)
        self.spans = self._timed(spans)
        self.calls = self._timed(calls)

        # Compiling and our own work nest like operators, which takes them out of the self time.
        apart = spans.filter(pl.col("kind").is_in([SpanKind.COMPILE, SpanKind.OWN]))
        apart = apart.rename({"kind": "span_kind"}).drop("key")
        ops = _regions_cut_at_steps(ops, steps, names)
        self.ops = self._timed(pl.concat([apart, ops], how="diagonal").fill_null(NONE))
        self.op_kind = self.ops.rows["kind"].to_numpy()
        self.parent, self.ops.when = nest(self.ops.when)
        length = self.ops.when.length
        self.self_ns = length - sum_by(self.parent, length, len(length))
        self.depth = fold_up(self.parent, (self.parent >= 0).astype(np.int32), np.add)
        self._levels = _levels(self.parent, self.depth)
        self._fill_op_stacks()

    def named(self, timed: Timed, *prefixes: str) -> Flags:
        matches = pl.any_horizontal(pl.col("text").str.starts_with(text) for text in prefixes)
        flags = self.names.to_frame().select(matches.fill_null(False)).to_series().to_numpy()
        if not flags.any():
            return np.zeros(timed.rows.height, dtype=bool)
        name = ints(timed.rows, "name")
        return at(np.append(flags, False), name.clip(NONE, len(flags)), False)

    def spans_of(self, kind: SpanKind) -> Flags:
        flags: Flags = self.spans.rows["kind"].to_numpy() == kind
        return flags

    def innermost_op(self, places: Ints) -> Ints:
        return innermost(self.ops.when, self.parent, places)

    def enclosing(self, marked: Flags) -> Ints:
        """For each operator, the nearest marked one among itself and its ancestors."""
        if not marked.any():
            return np.full(len(marked), NONE, dtype=np.int32)
        found = np.where(marked, np.arange(len(marked), dtype=np.int32), NONE)
        for rows, parents in self._levels:
            found[rows] = np.maximum(found[rows], found[parents])
        return found

    def traced_stack(self, places: Ints) -> Ints:
        if self.meta.lines != "traced":
            return np.full(len(places), NONE)
        return at(self.samples.stack, self.samples.when.covering(places))

    def _fill_op_stacks(self) -> None:
        stack = self.ops.stack
        missing = stack < 0
        stack[missing] = self.traced_stack(self.ops.when.start[missing])
        if missing.any() and ((stack < 0) & (at(stack, self.parent) >= 0)).any():
            self.ops.stack = at(stack, self.enclosing(stack >= 0))

    def _axis(self, tables: list[pl.DataFrame]) -> Axis:
        threads, times = {0}, []
        for table in tables:
            if len(table):
                start = ints(table, "start_ns")
                threads.update(table["thread"].unique())
                last = max(start.max(), (start + ints(table, "dur_ns")).max())
                times += [int(start.min()), int(last)]
        return Axis(threads, min(times, default=0), max(times, default=0))

    def _timed(self, rows: pl.DataFrame) -> Timed:
        start = self.axis.place(ints(rows, "thread"), ints(rows, "start_ns"))
        length = ints(rows, "dur_ns").clip(0)
        order = np.argsort(start, kind="stable")
        tied = np.diff(start[order]) == 0
        if tied.any():
            # Of those that start together, the longer encloses; of equals, a task its node.
            slots = np.flatnonzero(np.r_[tied, False] | np.r_[False, tied])
            some = order[slots]
            kind = rows["kind"].to_numpy()[some] if "seq" in rows.columns else np.zeros(len(some))
            inner = 2 - (kind == OpKind.BACKWARD_NODE) - 2 * (kind == OpKind.BACKWARD_TASK)
            order[slots] = some[np.lexsort((inner, -length[some], start[some]))]
        if (np.diff(order) != 1).any():
            rows, start, length = rows[order], start[order], length[order]
        return Timed(rows, Intervals(start, start + length), self.stacks.known(ints(rows, "stack")))


def _regions_cut_at_steps(
    ops: pl.DataFrame, steps: pl.DataFrame, names: pl.DataFrame
) -> pl.DataFrame:
    """A step can end inside a compiled function. What follows belongs to the next step."""
    regions = names.filter(pl.col("text").str.starts_with(REGION_NAME))["id"]
    if regions.is_empty() or steps.is_empty():
        return ops
    ends = np.sort(ints(steps, "end_ns"))
    rows = np.flatnonzero(
        ops["name"].is_in(regions.implode()) & ops["thread"].is_in(steps["thread"].implode())
    )
    start, length = ints(ops, "start_ns")[rows], ints(ops, "dur_ns").copy()
    step_end = np.r_[ends, np.iinfo(np.int64).max][np.searchsorted(ends, start, "right")]
    length[rows] = np.minimum(start + length[rows], step_end) - start
    return ops.with_columns(dur_ns=length)


def _levels(parent: Ints, depth: Ints) -> list[tuple[Ints, Ints]]:
    """The nested operators and their parents, one depth at a time."""
    small = depth.astype(np.min_scalar_type(depth.max(initial=0)))  # which sorts by radix
    by_depth = np.argsort(small, kind="stable")
    return [(rows, parent[rows]) for rows in np.split(by_depth, np.cumsum(np.bincount(small)))[1:]]


def names_by_id(names: pl.DataFrame) -> pl.Series:
    ids = ints(names, "id")
    rows = np.full(ids.max(initial=NONE) + 2, NONE)
    rows[ids.clip(NONE)] = np.arange(len(ids))
    return gather(names.select("text"), rows[:-1]).to_series()
