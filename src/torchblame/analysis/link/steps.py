"""Chooses the steps that a report covers, and finds where the loop really begins and ends."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import polars as pl

from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.model.intervals import Intervals, Ints, at, concat, look_up
from torchblame.analysis.model.stages import STAGES, Notice, Options
from torchblame.store.schema import NONE, OpKind, SpanKind
from torchblame.store.tables import Process

_FLAGS = ("open_start", "warmup", "observed", "recorded", "device")
_WARMUP_STEPS = 2


class ReadEvents(Protocol):
    def all_events(self) -> Events: ...

    def module_calls(self) -> Events:
        """At least those."""

    def parts(self, start_ns: int, end_ns: int) -> Iterator[tuple[Events, int, int]]:
        """At least the events between two times, in parts of bounded size with their own times."""


@dataclass
class Steps:
    rows: pl.DataFrame  # `Linked.steps`
    windows: pl.DataFrame
    stage: str
    loop_thread: int
    warnings: list[Notice]

    def at(self, time_ns: Ints) -> Ints:
        return _intervals(self.rows).covering(time_ns)

    def recorded_at(self, time_ns: Ints) -> np.ndarray:
        return _intervals(self.windows).covering(time_ns) >= 0

    def within(self, start_ns: int, end_ns: int) -> "Steps":
        """With only this part of the time counted."""
        start, end = pl.col("start_ns"), pl.col("end_ns")
        windows = self.windows.filter(start < end_ns, (start >= start_ns) | (end > start_ns))
        return replace(
            self, windows=windows.with_columns(start.clip(start_ns), end.clip(None, end_ns))
        )


def first_stage(stages: list[str]) -> str:
    return next((stage for stage in (*STAGES, *stages) if stage in stages), STAGES[0])


def choose_steps(process: Process, events: ReadEvents, options: Options) -> Steps:
    stored, meta, stage = pl.DataFrame(process.tables["steps"]), process.meta, options.stage
    rows = stored.with_columns(pl.col(_FLAGS).cast(pl.Boolean)).sort("start_ns")
    imported = not meta.whole_run
    if meta.role == "worker":
        rows, stage = _batches(process, rows), None
    elif (whole := rows.filter(pl.col("found_by") != "error")).height:
        rows = whole
    elif not rows.height:
        rows = _whole_run(events.all_events(), rows)
    if not imported and meta.role == "main" and rows.height:
        lone_run = rows["found_by"].to_list() == ["run"]
        rows = (_split_run if lone_run else _trim_start_up)(events, rows)

    stage = stage or first_stage(rows["stage"].unique(maintain_order=True).to_list())
    if options.step is not None and meta.role == "main":
        chosen = (pl.col("stage") == stage) & (pl.col("step") == options.step)
        rows, warnings = rows.with_columns(recorded=chosen & pl.col("observed")), list[Notice]()
    else:
        rows, warnings = _mark_recorded(rows, stage)
    threads = rows.filter(pl.col("stage") == stage)["thread"] if rows.height else rows["thread"]
    loop_thread = threads.mode().sort()[0] if len(threads) else 0
    # A trace's sums also cover the time around its steps.
    is_step = ~pl.col("found_by").is_in(["edge", "stub"])
    marked = pl.col("found_by").is_in(["trace", "optimizer"])
    if imported and rows.select(marked.any()).item():
        is_step = marked
    step = pl.when(is_step).then(is_step.cum_sum().cast(pl.Int64) - 1).otherwise(NONE)
    windows = rows.select("start_ns", "end_ns", step=step).filter(rows["recorded"])
    return Steps(
        rows.filter(is_step)
        .drop("open_start")
        .with_columns(weight=pl.col("recorded").cast(pl.Float64)),
        windows,
        stage,
        loop_thread,
        warnings,
    )


def _intervals(rows: pl.DataFrame) -> Intervals:
    return Intervals(ints(rows, "start_ns"), ints(rows, "end_ns"))


def _steps_like(template: pl.DataFrame, when: Intervals, **values: object) -> pl.DataFrame:
    columns = {
        **dict.fromkeys(_FLAGS, False),
        "stage": STAGES[0],
        "step": np.arange(len(when.start)),
        "observed": True,
        "recorded": True,
        **values,
    }
    rows = pl.DataFrame({"start_ns": when.start, "end_ns": when.end})
    rows = rows.with_columns(pl.lit(value).alias(name) for name, value in columns.items())
    return rows.select(pl.col(name).cast(kind) for name, kind in template.schema.items())


def _batches(worker: Process, template: pl.DataFrame) -> pl.DataFrame:
    fetches = pl.DataFrame(worker.tables["spans"]).filter(kind=int(SpanKind.FETCH))
    fetches = fetches.sort("start_ns", maintain_order=True)
    start = ints(fetches, "start_ns")
    when = Intervals(start, start + ints(fetches, "dur_ns"))
    rows = _steps_like(template, when, thread=fetches["thread"], found_by="batch")
    return rows.with_columns(fetches.select("key", "name"))


def _whole_run(events: Events, template: pl.DataFrame) -> pl.DataFrame:
    """For a process that was killed in its first step."""
    ops = events.ops.rows
    if not ops.height:
        return template
    times = events.axis.time(events.ops.when.edges())
    when = Intervals(times.min(keepdims=True), times.max(keepdims=True))
    return _steps_like(template, when, thread=ops["thread"].mode().min(), found_by="run")


def _mark_recorded(rows: pl.DataFrame, stage: str) -> tuple[pl.DataFrame, list[Notice]]:
    in_stage = rows["stage"] == stage
    recorded, observed = in_stage & rows["recorded"], in_stage & rows["observed"]
    count = f"{in_stage.sum()} {stage} step" + "s" * (in_stage.sum() != 1)
    if recorded.any() or not in_stage.any():
        return rows.with_columns(recorded=recorded), []
    if observed.any():
        message = (
            f"the run ended after {count}, before the schedule recorded any, so these figures are "
            "of warm-up steps. Run more steps for steady figures."
        )
        return rows.with_columns(recorded=observed), [Notice("short-run", message)]
    message = (
        f"the schedule recorded none of the {count}, so only step times are known. "
        "Run more steps, or wait for fewer in the schedule."
    )
    return rows.with_columns(recorded=recorded), [Notice("no-recorded-step", message)]


class _Sightings:
    """The moments of a span at which one thread's stack is known, in time order."""

    def __init__(self, events: Events, thread: int, start_ns: int, end_ns: int) -> None:
        span = events.axis.place(thread, np.array([start_ns, end_ns]))
        parts = []
        for part in (events.ops, events.spans, events.calls, events.samples):
            rows = np.arange(*np.searchsorted(part.when.start, span))
            parts.append((part, rows[part.stack[rows] >= 0]))
        ops, spans, calls, samples = (
            Intervals(*map(events.axis.time, part.when.pick(rows))) for part, rows in parts
        )
        if events.meta.lines == "sampled":
            # A sample speaks for half a tick back, but not into an operator that came before.
            floor = look_up(ops.start, np.maximum.accumulate(ops.end), samples.start)
            reach = np.maximum(samples.start - samples.length // 2, floor.clip(start_ns))
            samples = Intervals(np.minimum(reach, samples.start), samples.start)
        when = concat(ops, spans, calls, samples)
        order = np.argsort(when.start, kind="stable")
        self.start, self.end = when.pick(order)
        self.stack = np.concatenate([part.stack[rows] for part, rows in parts])[order]

    def between(self, start_ns: int, end_ns: int) -> slice:
        return slice(*np.searchsorted(self.start, [start_ns, end_ns]))

    def like(self, rows: slice, model: slice) -> Ints:
        """Those of `rows` whose stack also occurs in `model`."""
        found: Ints = rows.start + np.flatnonzero(np.isin(self.stack[rows], self.stack[model]))
        return found


def _trim_start_up(read: ReadEvents, rows: pl.DataFrame) -> pl.DataFrame:
    """The first step begins with the first stack that the second step repeats."""
    first = rows.row(0, named=True)
    if not first["open_start"] or rows.height < 2:
        return rows
    second, start = rows.row(1, named=True), None

    def sightings(step: dict[str, Any]) -> Iterator[tuple[Ints, Ints]]:
        for events, start_ns, end_ns in read.parts(step["start_ns"], step["end_ns"]):
            seen = _Sightings(events, first["thread"], first["start_ns"], second["end_ns"])
            own = seen.between(start_ns, end_ns)
            yield seen.start[own], seen.stack[own]

    if first["observed"] and second["observed"] and first["stage"] == second["stage"]:
        body = np.concatenate([np.unique(stack) for _, stack in sightings(second)])
        start = _earliest(time[np.isin(stack, body)] for time, stack in sightings(first))
    if start is None:
        start = _earliest(
            _training_work(*part) for part in read.parts(first["start_ns"], first["end_ns"])
        )
    is_first = pl.int_range(pl.len()) == 0
    if start is None:
        return rows.with_columns(warmup=pl.col("warmup") | is_first)
    return rows.with_columns(start_ns=pl.when(is_first).then(start).otherwise("start_ns"))


def _earliest(parts: Iterable[Ints]) -> int | None:
    return next((int(times.min()) for times in parts if len(times)), None)


def _training_work(events: Events, start_ns: int, end_ns: int) -> Ints:
    """With no stacks to compare: the times of fetches, module calls and autograd nodes."""
    times = np.concatenate(
        [
            ints(events.spans.rows, "start_ns")[events.spans_of(SpanKind.FETCH)],
            ints(events.calls.rows, "start_ns"),
            ints(events.ops.rows, "start_ns")[ints(events.ops.rows, "seq_count") > 0],
        ]
    )
    return times[(times >= start_ns) & (times < end_ns)]


def _split_run(read: ReadEvents, rows: pl.DataFrame) -> pl.DataFrame:
    """With no optimizer and no DataLoader, each call of the outermost module is a step."""
    run = rows.row(0, named=True)
    calls = _repeated_calls(read.module_calls(), run["thread"], run["start_ns"], run["end_ns"])
    if len(calls) < 2:
        return rows
    events = read.all_events()
    nodes = np.sort(ints(events.ops.rows, "start_ns")[events.op_kind == OpKind.BACKWARD_NODE])
    trains, earliest = len(nodes) > 0, calls[:-1]
    if trains:
        # The calls that one backward covers, such as a cell's over a sequence, are one step.
        nodes_before, firsts = np.unique(np.searchsorted(nodes, calls), return_index=True)
        calls, earliest = calls[firsts], nodes[nodes_before[1:] - 1]
    if len(calls) < 2:
        return rows
    seen = _Sightings(events, run["thread"], run["start_ns"], run["end_ns"])
    body = seen.between(calls[0], calls[1] + 1)
    # What the loop does before it calls the module belongs to the step that follows.
    before = seen.between(run["start_ns"], calls[0] + 1)
    head = slice(seen.like(before, body)[0], before.stop)
    heads = seen.start[seen.like(slice(head.stop, len(seen.start)), head)]
    starts = np.r_[seen.start[head.start], heads[np.searchsorted(heads, earliest, "right")]]
    tail = seen.like(seen.between(calls[-1], run["end_ns"]), seen.between(starts[0], starts[-1]))
    end = min(seen.end[tail].max(initial=calls[-1]) + 1, run["end_ns"])

    warms = events.meta.schedule == "default" and len(calls) > _WARMUP_STEPS + 1
    warmup = np.arange(len(calls)) < (_WARMUP_STEPS if warms else 0)
    return _steps_like(
        rows,
        Intervals(starts, np.r_[starts[1:], end]),
        stage=run["stage"] if trains else "predict",
        thread=run["thread"],
        found_by="module",
        warmup=warmup,
        recorded=~warmup,
        device=run["device"],
    )


def _repeated_calls(events: Events, thread: int, start_ns: int, end_ns: int) -> Ints:
    """The times of the outermost module call that repeats through most of the run."""
    stack = events.calls.stack
    outermost = (at(events.stacks.module_depth, stack) == 1) & ~at(
        events.stacks.in_backward_call, stack, False
    )
    calls = events.calls.rows.with_columns(stack=stack).filter(
        outermost & (stack != NONE),
        pl.col("thread") == thread,
        pl.col("start_ns").is_between(start_ns, end_ns, closed="left"),
    )
    time = pl.col("start_ns")
    sites = calls.group_by("stack").agg(first=time.min(), span=time.max() - time.min())
    # Of an encoder called once and a decoder called many times a pass, the encoder marks it.
    sites = sites.filter(pl.col("span") > 0, pl.col("span") * 2 >= pl.col("span").max())
    chosen = sites.sort("first")["stack"].head(1).to_list()
    return np.unique(ints(calls.filter(pl.col("stack").is_in(chosen)), "start_ns"))
