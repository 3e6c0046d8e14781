"""One typical step as slices on tracks, across threads, workers, streams and ranks."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from torchblame.analysis.device import join_kernels
from torchblame.analysis.model.intervals import LONG_NS
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import PHASES, Kind, Linked, Outline
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, KernelKind, OpKind, SpanKind

MOST_PROCESSES = 32
TASK_PREFIX = "autograd::engine::evaluate_function: "

_END = pl.col("start_ns") + pl.col("dur_ns")
_IS_BACKWARD = pl.col("kind").is_in([Kind.BACKWARD, Kind.RECOMPUTE])
_SLICES = {
    "track": pl.String,
    "depth": pl.Int64,
    "start_ns": pl.Int64,
    "dur_ns": pl.Int64,
    "name": pl.String,  # null for a stretch of time on one line
    "kind": pl.String,  # a phase, or user, region, device, comm or copy
    "file": pl.String,
    "line": pl.Int64,
    "id": pl.String,
    "cause": pl.String,  # the `id` of the forward operator, or of the launch
}


@dataclass(frozen=True)
class Timeline:
    step: int | None  # None for a trace that marks no steps
    slices: pl.DataFrame  # `group`, then `_SLICES`; times start at 0, and tracks are in order
    whole: bool  # false where there were more than `MOST_PROCESSES`


def step_timeline(run: Run) -> Timeline | None:
    """The recorded step whose duration is the median. None if there is none."""
    steps = run.steps.filter("recorded").group_by("step").agg(pl.mean("total_ms"), ranks=pl.len())
    steps = steps.filter(pl.col("ranks") == pl.max("ranks")).sort("total_ms", "step")
    step = steps["step"][steps.height // 2] if steps.height else None

    ids = list(dict.fromkeys(meta.id for meta in run.metas))
    groups = []
    mains: dict[str, tuple[ProcessMeta, tuple[int, int]]] = {}
    for process in _first_processes(run):
        meta = process.meta
        if meta.role == "main":
            # After a restart, a rank can have a step twice.
            window = _window(process, step)
            if window is None or any(main.rank == meta.rank for main, _ in mains.values()):
                continue
            mains[meta.id] = meta, window
        elif meta.parent not in mains:
            continue
        main, (start, end) = mains[meta.parent or meta.id]
        offset = clock_offset_ns(run, meta)
        shift = offset - clock_offset_ns(run, main)
        label = process_label(meta, main.rank if run.ranks.height > 1 else None)
        start, end = start - shift, end - shift
        # Of a long trace that marks no steps, the first window is shown.
        linked = process.linker.around(start, start if step is None else end)
        slices = _slices(linked, start, min(end, linked.end_ns))
        slices = slices.with_columns(pl.col("start_ns") + offset)
        groups.append(slices.select(pl.lit(label).alias("group"), pl.all()))
        if len(groups) == len(ids):
            break
    if not any(group.height for group in groups):
        return None
    slices = pl.concat(_side_by_side(groups))
    slices = slices.with_columns(pl.col("start_ns") - pl.min("start_ns"))
    return Timeline(step, slices, len(ids) <= MOST_PROCESSES)


def _first_processes(run: Run) -> Iterator[Outline]:
    seen = set()
    for process in run.outlines():
        seen.add(process.meta.id)
        if len(seen) > MOST_PROCESSES:
            return
        yield process


def clock_offset_ns(run: Run, meta: ProcessMeta) -> int:
    """Add it to a process's times to get Unix time on the first rank's clock."""
    aligned = run.rank_comparison.clock_offsets_ns
    main = next((main for main in run.metas if main.id == meta.parent), meta)
    correction = aligned.get(main.id, main.epoch_offset_ns) - main.epoch_offset_ns
    return int(meta.epoch_offset_ns + correction)


def process_label(meta: ProcessMeta, rank: int | None) -> str:
    if meta.role == "worker":
        return f"DataLoader worker {meta.pid}" + ("" if rank is None else f" of rank {rank}")
    return "Main process" if rank is None else f"Rank {rank}"


def free_rows(spans: pl.DataFrame) -> pl.Series:
    """For spans in order of start, the first row that is free by then."""
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    rows = []
    for start, end in spans.select("start_ns", end=_END).iter_rows():
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        rows.append(heapq.heappop(free) if free else len(busy))
        heapq.heappush(busy, (end, rows[-1]))
    return pl.Series("row", rows, pl.Int64)


def line_stretches(linked: Linked, within: pl.Expr) -> pl.DataFrame:
    """How long each thread stayed on a line: thread, start_ns, dur_ns, file, line, backward."""
    columns = ["thread", "start_ns", "dur_ns", "stack", _IS_BACKWARD.alias("backward")]
    blamed = within & (pl.col("stack") != NONE) & (pl.col("kind") < Kind.COMPILE)
    pieces = [
        linked.ops.filter(blamed, pl.col("parent") == NONE).select(columns),
        linked.python.filter(blamed, "placed", pl.col("op") == NONE).select(columns),
    ]
    rows = linked.with_lines(pl.concat(pieces, how="vertical_relaxed")).drop_nulls("file")
    keys = ["thread", "file", "line", "backward"]
    changes = pl.any_horizontal(pl.col(key) != pl.col(key).shift() for key in keys)
    pauses = pl.col("start_ns") - _END.shift() > LONG_NS
    return (
        rows.sort("thread", "start_ns")
        .group_by((changes | pauses).fill_null(True).cum_sum().alias("run"), maintain_order=True)
        .agg(pl.first(*keys, "start_ns"), dur_ns=_END.max() - pl.first("start_ns"))
        .drop("run")
    )


def _window(process: Outline, step: int | None) -> tuple[int, int] | None:
    rows = process.windows if step is None else process.steps.filter("recorded", step=step)
    return rows.select("start_ns", "end_ns").row(0) if rows.height else None


def _side_by_side(groups: list[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Ranks of different runs have no clock in common, so they are made to start together."""
    groups = [group for group in groups if group.height]
    spans = [group.select(pl.min("start_ns"), end=_END.max()).row(0) for group in groups]
    first, last = spans[0]
    for index, (group, (start, end)) in enumerate(zip(groups, spans, strict=True)):
        apart = max(start - last, first - end) > last - first
        yield group.with_columns(
            pl.col("start_ns") - (start - first) * apart, pl.col("id", "cause") + f" {index}"
        )


def _slices(linked: Linked, start: int, end: int) -> pl.DataFrame:
    within = (pl.col("start_ns") < end) & (start < _END)
    ops = linked.ops.with_row_index("row").filter(within)
    layers = [
        _lines(linked, within),
        _spans(linked, within),
        pl.concat([_ops(linked, ops), _launches(linked, within)], how="diagonal_relaxed"),
    ]
    host = pl.concat(
        [layer.with_columns(layer=index) for index, layer in enumerate(layers)],
        how="diagonal_relaxed",
    ).with_columns(
        depth=pl.struct("layer", "depth").rank("dense").over("thread") - 1,
        track=pl.col("thread").replace_strict(_track_names(linked), default="unknown thread"),
    )
    host = host.sort(pl.col("thread") != linked.loop_thread, "thread")
    host = pl.concat([_phases(linked, within), host], how="diagonal_relaxed").with_columns(
        start_ns=pl.col("start_ns").clip(start),
        dur_ns=_END.clip(None, end) - pl.col("start_ns").clip(start),
    )
    parts = [pl.DataFrame(schema=_SLICES), host]
    if linked.process.tables["kernels"].num_rows:
        parts.append(_kernels(linked, start, end))
    slices = pl.concat(parts, how="diagonal_relaxed")
    return slices.select(pl.col(name).cast(kind) for name, kind in _SLICES.items())


def _track_names(linked: Linked) -> dict[int, str]:
    names = list(linked.threads.values())
    return {
        thread: name if names.count(name) == 1 else f"{name} ({thread})"
        for thread, name in linked.threads.items()
    }


def _phase_name() -> pl.Expr:
    return pl.col("phase").replace_strict(dict(enumerate(PHASES)), return_dtype=pl.String)


def _phases(linked: Linked, within: pl.Expr) -> pl.DataFrame:
    phases = linked.phases.with_columns(dur_ns=pl.col("end_ns") - pl.col("start_ns"))
    return phases.filter(within, linked.meta.role == "main").with_columns(
        track=pl.lit("Phases"), depth=0, name=_phase_name(), kind=_phase_name()
    )


def _lines(linked: Linked, within: pl.Expr) -> pl.DataFrame:
    return line_stretches(linked, within).with_columns(depth=0, kind=pl.lit("user"))


def _spans(linked: Linked, within: pl.Expr) -> pl.DataFrame:
    # Compiling and our own work are among the operators.
    shown = ~pl.col("kind").is_in([SpanKind.COMPILE, SpanKind.OWN])
    spans = linked.table("spans").filter(within, shown)
    spans = linked.with_lines(spans.sort("thread", "start_ns", -pl.col("dur_ns")))
    rows = [free_rows(part) for part in spans.partition_by("thread")]
    fetch, name = pl.col("kind") == SpanKind.FETCH, linked.text(spans["name"]).fill_null("")
    return spans.with_columns(
        depth=pl.concat(rows) if rows else 0,
        name=pl.when(fetch).then("fetch from " + name).otherwise(name),
        kind=pl.when(fetch).then(pl.lit("data")).otherwise(pl.lit("region")),
    )


def _ops(linked: Linked, ops: pl.DataFrame) -> pl.DataFrame:
    is_task = pl.col("op_kind") == OpKind.BACKWARD_TASK
    starts_backward = is_task | (pl.col("op_kind") == OpKind.BACKWARD_NODE)
    return linked.with_lines(ops).select(
        "thread",
        "depth",
        "start_ns",
        "dur_ns",
        "file",
        "line",
        name=linked.text(ops["name"]).fill_null("torchblame").str.strip_prefix(TASK_PREFIX),
        kind=pl.when(_IS_BACKWARD).then(pl.lit("backward")).otherwise(_phase_name()),
        id=pl.format("op {}", "row"),
        cause=pl.when(starts_backward).then(pl.format("op {}", "origin")),
    )


def _launches(linked: Linked, within: pl.Expr) -> pl.DataFrame:
    calls = linked.table("launches").filter(within)
    middle = pl.col("start_ns") + pl.col("dur_ns") // 2
    calls = linked.with_lines(linked.locate(calls.with_columns(time_ns=middle)))
    return calls.select(
        "thread",
        "start_ns",
        "dur_ns",
        "file",
        "line",
        linked.text(calls["name"]),
        (gather(linked.ops.select("depth"), calls["op"])["depth"] + 1).fill_null(0),
        kind=pl.lit("device"),
        id=pl.format("launch {}", "correlation"),
    )


def _kernels(linked: Linked, start: int, end: int) -> pl.DataFrame:
    """From the step's start until the last kernel that it launched, however late that ran."""
    kernels = join_kernels(linked)
    launched = kernels.filter(pl.col("launch_ns").is_between(start, end, "left"))
    until = max([end, *launched["end_ns"].top_k(1)])
    kernels = kernels.filter(pl.col("start_ns") < until, pl.col("end_ns") > start)
    kernels = linked.with_lines(kernels.sort("device", "stream", "start_ns")).with_columns(
        start_ns=pl.col("start_ns").clip(start),
        dur_ns=pl.col("end_ns").clip(None, until) - pl.col("start_ns").clip(start),
    )
    rows = [free_rows(part) for part in kernels.partition_by("device", "stream")]
    kind = pl.when(pl.col("activity") == KernelKind.KERNEL).then(pl.lit("device"))
    return kernels.select(
        "start_ns",
        "dur_ns",
        "file",
        "line",
        linked.text(kernels["name"]),
        track=pl.format("GPU {} stream {}", "device", "stream"),
        depth=pl.concat(rows) if rows else 0,
        kind=pl.when("comm").then(pl.lit("comm")).otherwise(kind.otherwise(pl.lit("copy"))),
        cause=pl.when(pl.col("launch_ns").is_not_null()).then(
            pl.format("launch {}", "correlation")
        ),
    )
