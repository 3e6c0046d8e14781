"""One typical step as slices on tracks, across threads, workers, streams and ranks."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from torchblame.analysis.device.join import join_kernels, outermost_names
from torchblame.analysis.model.intervals import LONG_NS
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import PHASES, Kind, Linked, Outline
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, KernelKind, OpKind, SpanKind

MOST_PROCESSES = 32
CRITICAL = "Critical path"  # the name of its track
TASK_PREFIX = "autograd::engine::evaluate_function: "

_END = pl.col("start_ns") + pl.col("dur_ns")
_IS_BACKWARD = pl.col("kind").is_in([Kind.BACKWARD, Kind.RECOMPUTE])
_SLICES = {
    "track": pl.String,
    "depth": pl.Int64,
    "start_ns": pl.Int64,
    "dur_ns": pl.Int64,
    "name": pl.String,  # null for a stretch of time on one line
    "kind": pl.String,  # a phase, or user, region, device, comm, copy or critical
    "file": pl.String,
    "line": pl.Int64,
    "id": pl.String,
    "cause": pl.String,  # the `id` of the forward operator, or of the launch
    # These say what the cause is, since it may lie before the step.
    "cause_name": pl.String,
    "cause_step": pl.Int64,
    # Where it crosses the step's edge, what is cut off.
    "before_ns": pl.Int64,
    "after_ns": pl.Int64,
    "critical": pl.Boolean,  # whether the critical path runs through it; null if that is unknown
}
_LANES = {
    "loop": "host",
    "worker": "DataLoader workers",
    "thread": "another thread",
    "device": "GPU",
    "comm": "communication",
}


@dataclass(frozen=True)
class Timeline:
    step: int | None  # None for a trace that marks no steps
    slices: pl.DataFrame  # `group`, then `_SLICES`; times start at 0, and tracks are in order
    # The run's ranks that it lacks, and workers beyond `MOST_PROCESSES`.
    ranks_left_out: list[int]
    workers_left_out: int


def step_timeline(run: Run) -> Timeline | None:
    """A recorded step of about the median duration. None if there is none."""
    step = _typical_step(run)
    path = None if step is None or run.replay.is_blind else run.replay.path(step)
    # On one thread of one process, all is on the path.
    if path is not None and path["process"].n_unique() < 2 and (path["lane"] == "loop").all():
        path = None
    wanted, workers_left_out = _chosen_processes(run)
    groups = []
    mains: dict[str, tuple[ProcessMeta, tuple[int, int]]] = {}
    for process in _opened(run, wanted):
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
        linked = process.linker.around(_reach(process, start), start if step is None else end)
        own_path = None if path is None else path.filter(process=meta.id)
        slices = _slices(linked, start, min(end, linked.end_ns), own_path)
        slices = slices.with_columns(pl.col("start_ns") + offset)
        groups.append(slices.select(pl.lit(label).alias("group"), pl.all()))
    if not any(group.height for group in groups):
        return None
    slices = pl.concat(_side_by_side(groups))
    slices = slices.with_columns(pl.col("start_ns") - pl.min("start_ns"))
    shown = {main.rank or 0 for main, _ in mains.values()}
    return Timeline(step, slices, sorted(set(run.ranks["rank"]) - shown), workers_left_out)


def _typical_step(run: Run) -> int | None:
    """The nearest to the median, of those whose critical path is known if there are any."""
    steps = run.steps.filter("recorded").group_by("step").agg(pl.mean("total_ms"), ranks=pl.len())
    steps = steps.filter(pl.col("ranks") == pl.max("ranks")).sort("total_ms", "step")
    if steps.is_empty():
        return None
    away = (pl.int_range(pl.len()) - steps.height // 2).abs()
    replayed = pl.col("step").is_in([joined.step for joined in run.replay.steps])
    return int(steps.sort(~replayed, away, "step")["step"][0])


def _chosen_processes(run: Run) -> tuple[set[str], int]:
    """The straggler, the first ranks and then their workers; and how many workers have no room."""
    straggler = run.rank_comparison.straggler
    mains = [meta for meta in run.metas if meta.role == "main"]
    mains.sort(key=lambda meta: straggler is None or meta.rank != straggler.rank)
    ids = list(dict.fromkeys(meta.id for meta in mains))[:MOST_PROCESSES]
    workers = [meta.id for main in ids for meta in run.metas if meta.parent == main]
    workers, room = list(dict.fromkeys(workers)), MOST_PROCESSES - len(ids)
    return {*ids, *workers[:room]}, len(workers[room:])


def _opened(run: Run, ids: set[str]) -> Iterator[Outline]:
    left = set(ids)
    for process in run.outlines():
        if process.meta.id in ids:
            yield process
        left.discard(process.meta.id)
        if not left:
            return


def _reach(process: Outline, start: int) -> int:
    """From when to read: the device may still be running what the step before launched."""
    before = process.steps.filter(pl.col("start_ns") < start).tail(1).filter("device")
    return int(before["start_ns"][0]) if before.height else start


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


def _slices(linked: Linked, start: int, end: int, path: pl.DataFrame | None) -> pl.DataFrame:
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
    host = pl.concat([_phases(linked, within), host], how="diagonal_relaxed")
    parts = [pl.DataFrame(schema=_SLICES | {"stream": pl.Int64}), _clipped(host, start, end)]
    if linked.process.tables["kernels"].num_rows:
        parts.append(_kernels(linked, start, end))
    slices = pl.concat(parts, how="diagonal_relaxed")
    if path is not None:
        slices = _with_path(slices, path, start)
    return slices.select(pl.col(name).cast(kind) for name, kind in _SLICES.items())


def _clipped(slices: pl.DataFrame, start: int, end: int) -> pl.DataFrame:
    return slices.with_columns(
        start_ns=pl.col("start_ns").clip(start),
        dur_ns=_END.clip(None, end) - pl.col("start_ns").clip(start),
        before_ns=(start - pl.col("start_ns")).clip(0),
        after_ns=(_END - end).clip(0),
    )


def _with_path(slices: pl.DataFrame, path: pl.DataFrame, start: int) -> pl.DataFrame:
    """Marks the slices that this process's part of the path touches, and gives it a track."""
    path = path.filter(pl.col("end_ns") > start).sort("start_ns")
    on_stream = pl.col("lane").is_in(["device", "comm"])
    stretches = path.select(
        pl.col("track").cast(pl.Int64).alias("key"),
        on_stream=on_stream,
        begins="start_ns",
        ends="end_ns",
    )
    keyed = slices.with_row_index("row").select(
        "row",
        "start_ns",
        key=pl.coalesce("stream", "thread").cast(pl.Int64),
        on_stream=pl.col("stream").is_not_null(),
        last_ns=_END - 1,
    )
    latest = keyed.sort("last_ns").join_asof(
        stretches,
        left_on="last_ns",
        right_on="begins",
        by=["key", "on_stream"],
        check_sortedness=False,
    )
    touched = latest.sort("row").select(critical=pl.col("ends") > pl.col("start_ns"))
    slices = slices.with_columns(touched.fill_null(False))
    track = path.select(
        "start_ns",
        dur_ns=pl.col("end_ns") - pl.col("start_ns"),
        name=pl.col("lane").replace(_LANES),
        kind=pl.lit("critical"),
        track=pl.lit(CRITICAL),
        depth=0,
        critical=True,
    )
    track = _clipped(track, start, path["end_ns"].to_numpy().max(initial=start))
    return pl.concat([track, slices], how="diagonal_relaxed")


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
    origins = gather(linked.ops.select("name", "step"), ops["origin"])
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
        cause_name=pl.when(starts_backward).then(linked.text(origins["name"])),
        cause_step=_step_numbers(linked, origins["step"]),
    )


def _step_numbers(linked: Linked, rows: pl.Series) -> pl.Series:
    return gather(linked.steps.select("step"), rows.fill_null(NONE)).to_series()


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
    kernels = linked.with_lines(kernels.sort("device", "stream", "start_ns"))
    kernels = kernels.with_columns(dur_ns=pl.col("end_ns") - pl.col("start_ns"))
    kernels = _clipped(kernels, start, until)
    is_launched = pl.col("launch_ns").is_not_null()
    launcher = linked.text(outermost_names(linked, kernels["op"])).str.strip_prefix(TASK_PREFIX)
    rows = [free_rows(part) for part in kernels.partition_by("device", "stream")]
    kind = pl.when(pl.col("activity") == KernelKind.KERNEL).then(pl.lit("device"))
    return kernels.select(
        "start_ns",
        "dur_ns",
        "file",
        "line",
        "stream",
        "before_ns",
        "after_ns",
        linked.text(kernels["name"]),
        track=pl.format("GPU {} stream {}", "device", "stream"),
        depth=pl.concat(rows) if rows else 0,
        kind=pl.when("comm").then(pl.lit("comm")).otherwise(kind.otherwise(pl.lit("copy"))),
        cause=pl.when(is_launched).then(pl.format("launch {}", "correlation")),
        cause_name=pl.when(is_launched).then(launcher.fill_null("a launch outside operators")),
        cause_step=_step_numbers(linked, kernels["step"]),
    )
