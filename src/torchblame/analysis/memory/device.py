"""One process's memory on one device: the peak, what holds it, the curves and the failures."""

from dataclasses import dataclass

import polars as pl

from torchblame.analysis.memory.blocks import (
    ALWAYS,
    NEVER,
    in_order,
    is_whole,
    live_at,
    live_curve,
    make_blocks,
    window_edges,
)
from torchblame.analysis.memory.leaks import find_leaks
from torchblame.analysis.memory.results import PARTS, DeviceMemory, Moment, OutOfMemory, Snapshot
from torchblame.analysis.model import PHASES, Kind, Linked, Phase
from torchblame.store.schema import NONE, Role

_CURVE_POINTS = 500
_PLACE = ["file", "line", "function"]
_PART_OF_ROLE = {
    Role.PARAMETER: "parameters",
    Role.GRADIENT: "gradients",
    Role.OPTIMIZER_STATE: "optimizer_state",
    Role.BUFFER: "other",
}


@dataclass
class _Ledger:
    linked: Linked
    device: str
    allocs: pl.DataFrame
    edges: pl.Series
    blocks: pl.DataFrame  # with the blame columns and their lines
    curve: pl.DataFrame
    has_totals: bool

    @property
    def whole(self) -> bool:
        return is_whole(self.linked, self.device)

    def table(self, name: str) -> pl.DataFrame:
        return _of_device(self.linked, name, self.device)


def analyse_device(linked: Linked, device: str) -> tuple[DeviceMemory, pl.DataFrame]:
    """The device's figures, and its charges to lines and modules."""
    ledger = _read_ledger(linked, device)
    counted = _counted(ledger)
    per_step = _step_figures(ledger, counted)
    origin = ["stack", "owner", "kind", "phase", "module"]
    charges = [ledger.blocks.filter("recorded").select(*origin, "op", alloc_bytes="bytes")]

    peak = peak_at = None
    peak_ns = _peak_time(ledger)
    if peak_ns is not None:
        live = _live_blocks(ledger, peak_ns)
        peak, peak_at = _snapshot(ledger, live), _allocation_at(ledger, peak_ns)
        charges.append(live.select(*origin, peak_bytes="bytes"))

    leaks = linked.with_lines(_leaks(ledger, per_step))
    if _can_show_growth(ledger, per_step):
        charges.append(leaks.select("stack", "owner", "module", "growth_bytes"))

    run_peak_bytes, run_peak_at = _run_peak(ledger, counted)
    held = _largest(pl.concat([counted["reserved_bytes"], ledger.allocs["reserved_bytes"]]))
    memory = DeviceMemory(
        device=device,
        rank=linked.meta.rank or 0,
        whole=ledger.whole or ledger.has_totals,
        peak=peak,
        peak_at=peak_at,
        run_peak_bytes=run_peak_bytes,
        run_peak_at=run_peak_at,
        reserved_bytes=None if device == "cpu" else held,
        resident_bytes=_largest(counted["reserved_bytes"]) if device == "cpu" else None,
        step_curve=_step_curve(ledger, peak_ns),
        step_phases=_step_phases(linked, peak_ns),
        run_curve=_of_stage(linked, per_step).select(
            "step", "live_bytes", "peak_bytes", "reserved_bytes", "resident_bytes"
        ),
        leaks=leaks.group_by(_PLACE, maintain_order=True)
        .agg(pl.col("growth_bytes").sum(), pl.col("confirmed").any())
        .select(pl.lit(linked.meta.rank or 0).alias("rank"), pl.lit(device).alias("device"), "*"),
        out_of_memory=_out_of_memory(ledger),
    )
    return memory, pl.concat(charges, how="diagonal_relaxed")


def _of_device(linked: Linked, table: str, device: str) -> pl.DataFrame:
    rows = linked.table(table)
    return rows.filter(linked.text(rows["device"]) == device)


def _of_stage(linked: Linked, steps: pl.DataFrame) -> pl.DataFrame:
    return steps.filter(pl.col("stage") == linked.stage, pl.col("found_by") != "error")


def _largest(values: pl.Series) -> int | None:
    return max(values.filter(values > 0).top_k(1), default=None)


def _read_ledger(linked: Linked, device: str) -> _Ledger:
    allocs = in_order(_of_device(linked, "allocs", device))
    edges = window_edges(linked, device)
    blocks = make_blocks(allocs, _of_device(linked, "storages", device), edges)
    blocks = blocks.rename({"module": "holder"})
    seen = linked.locate(blocks.filter("seen").with_columns(time_ns="born_ns")).drop("time_ns")
    blocks = pl.concat([seen, blocks.filter(~pl.col("seen"))], how="diagonal_relaxed")
    blocks = linked.with_lines(blocks).with_columns(
        pl.col("recorded").fill_null(False),
        pl.col("owner").fill_null(linked.loop_thread),
        module=pl.when(pl.col("holder") != NONE).then("holder").otherwise("module"),
    )
    # The CPU allocator's totals count only what was allocated while a profiler ran.
    totals = allocs.filter((pl.col("total_bytes") != NONE) & (device != "cpu"))
    curve = live_curve(blocks, totals)
    return _Ledger(linked, device, allocs, edges, blocks, curve, not totals.is_empty())


def _counted(ledger: _Ledger) -> pl.DataFrame:
    """The recorder's own figures at the end of each step."""
    counted = ledger.table("step_memory").unique("time_ns", keep="last").sort("time_ns")
    figures = pl.col("live_bytes", "peak_bytes", "reserved_bytes").replace(NONE, None)
    counted = counted.select(figures, "peak_stack", end_ns="time_ns")
    if not ledger.whole:
        return counted
    # The allocator never saw memory-mapped weights, so its count lacks them.
    outside = live_curve(ledger.blocks.filter(~pl.col("seen")), pl.DataFrame())
    return counted.with_columns(
        pl.col("live_bytes", "peak_bytes") + live_at(outside, counted["end_ns"])
    )


def _step_figures(ledger: _Ledger, counted: pl.DataFrame) -> pl.DataFrame:
    """Every step with its memory: as the recorder counted it, else from the ledger."""
    steps = ledger.linked.steps.join(counted, on="end_ns", how="left", maintain_order="left")
    if not ledger.curve.is_empty() and steps["live_bytes"].is_null().all():
        from_ledger = pl.when("observed").then(live_at(ledger.curve, steps["end_ns"]))
        steps = steps.with_columns(live_bytes=from_ledger)
    size, unknown = pl.col("reserved_bytes"), pl.lit(None, pl.Int64)
    on_cpu = ledger.device == "cpu"
    return steps.with_columns(
        reserved_bytes=unknown if on_cpu else size, resident_bytes=size if on_cpu else unknown
    )


def _peak_time(ledger: _Ledger) -> int | None:
    """The first instant at which the recorded steps held the most."""
    curve, ends = ledger.curve, ["start_ns", "end_ns"]
    # A step that failed is in no sum, but it is where the memory matters most.
    failed = _cut_short(ledger.linked).filter(pl.col("observed") == 1)
    windows = pl.concat([ledger.linked.windows.select(ends), failed.select(ends)])
    if curve.is_empty():
        return None
    if not windows.is_empty():
        inside = curve.join_asof(
            windows.sort("start_ns"), left_on="time_ns", right_on="start_ns", check_sortedness=False
        ).filter(pl.col("time_ns") <= pl.col("end_ns"))
        starts = windows.select(time_ns="start_ns", bytes=live_at(curve, windows["start_ns"]))
        curve = pl.concat([inside.select("time_ns", "bytes"), starts])
    return int(curve.filter(pl.col("bytes") == pl.max("bytes")).select(pl.min("time_ns")).item())


def _cut_short(linked: Linked) -> pl.DataFrame:
    return linked.table("steps").filter(pl.col("found_by") == "error")


def _step_around(linked: Linked, time_ns: int) -> pl.DataFrame:
    """That step's row, if any. One that an exception cut short counts here."""
    columns = ["stage", "step", "start_ns", "end_ns", pl.col("observed").cast(pl.Boolean)]
    steps = pl.concat(
        [linked.steps.select(columns), _cut_short(linked).select(columns)], how="vertical_relaxed"
    )
    return steps.filter(pl.col("start_ns") <= time_ns, pl.col("end_ns") >= time_ns).head(1)


def _live_blocks(ledger: _Ledger, time_ns: int) -> pl.DataFrame:
    """The blocks live then, each with its `part`, and one more row for what only totals show."""
    step = _step_around(ledger.linked, time_ns)
    start_ns, observed = (
        step.select("start_ns", "observed").row(0) if step.height else (ALWAYS, True)
    )
    # An unobserved step has no phases, but a module on the stack shows that forward ran.
    forward = (
        (pl.col("phase") == Phase.FORWARD) | (pl.col("kind") == Kind.RECOMPUTE)
        if observed
        else pl.col("module") != NONE
    )
    live = ledger.blocks.filter(pl.col("born_ns") <= time_ns, pl.col("died_ns") > time_ns)
    unknown = live_at(ledger.curve, pl.Series([time_ns])).item() - live["bytes"].sum()
    if unknown > 0:
        rest = {"bytes": unknown, "owner": ledger.linked.loop_thread}
        rest |= dict.fromkeys(["stack", "module", "role"], NONE)
        live = pl.concat([live, pl.DataFrame([rest])], how="diagonal_relaxed")
    return live.with_columns(
        part=pl.when(pl.col("role") != NONE)
        .then(pl.col("role").replace_strict(_PART_OF_ROLE, default="other"))
        .when(forward & (pl.col("born_ns") >= start_ns))
        .then(pl.lit("activations"))
        .otherwise(pl.lit("other"))
    )


def _snapshot(ledger: _Ledger, live: pl.DataFrame) -> Snapshot:
    parts: dict[str, int | None] = dict.fromkeys(PARTS, 0)
    if not ledger.linked.process.tables["storages"].num_rows:
        parts |= dict.fromkeys(["parameters", "gradients", "optimizer_state"])
    parts |= dict(live.group_by("part").agg(pl.sum("bytes")).iter_rows())
    holders = (
        live.group_by(*_PLACE, "part")
        .agg(pl.sum("bytes"), blocks=pl.col("born_ns").count())
        .sort("bytes", "file", "line", "part", descending=[True, False, False, False])
    )
    return Snapshot(int(live["bytes"].sum()), parts, holders)


def _moment(linked: Linked, time_ns: int, stack: int) -> Moment:
    step = _step_around(linked, time_ns)
    stage, number = step.select("stage", "step").row(0) if step.height else (None, None)
    file, line, function = linked.with_lines(pl.DataFrame({"stack": [stack]})).select(_PLACE).row(0)
    return Moment(linked.meta.rank or 0, stage, number, file, line, function)


def _allocation_at(ledger: _Ledger, time_ns: int) -> Moment:
    stacks = ledger.blocks.filter(pl.col("born_ns") == time_ns)["stack"]
    return _moment(ledger.linked, time_ns, max(stacks, default=NONE))


def _run_peak(ledger: _Ledger, counted: pl.DataFrame) -> tuple[int | None, Moment | None]:
    in_ledger, in_steps = _largest(ledger.curve["bytes"]), _largest(counted["peak_bytes"])
    if in_steps is not None and in_steps > (in_ledger or 0):
        step = counted.filter(pl.col("peak_bytes") == in_steps).row(0, named=True)
        return in_steps, _moment(ledger.linked, step["end_ns"], step["peak_stack"])
    if in_ledger is None:
        return None, None
    time_ns = ledger.curve.filter(pl.col("bytes") == in_ledger)["time_ns"][0]
    return in_ledger, _allocation_at(ledger, time_ns)


def _step_curve(ledger: _Ledger, peak_ns: int | None) -> pl.DataFrame:
    if peak_ns is None:
        return pl.DataFrame(schema={"time_ms": pl.Float64, "bytes": pl.Int64})
    step = _step_around(ledger.linked, peak_ns)
    times = ledger.allocs["time_ns"] if ledger.allocs.height else pl.Series([peak_ns])
    start_ns, end_ns = (
        step.select("start_ns", "end_ns").row(0) if step.height else (times[0], times[-1])
    )
    ends = pl.Series("time_ns", [start_ns, end_ns])
    curve = pl.concat(
        [
            pl.DataFrame([ends, live_at(ledger.curve, ends)]),
            ledger.curve.filter(pl.col("time_ns").is_between(start_ns, end_ns, closed="none")),
        ]
    ).sort("time_ns")
    # Thinning keeps each slice's ends and extremes, so a spike or a plateau keeps its shape.
    slice_ = (pl.col("time_ns") - start_ns) // ((end_ns - start_ns) // _CURVE_POINTS + 1)
    row = pl.int_range(pl.len())
    keep = (row == pl.col("bytes").arg_max()) | (row == pl.col("bytes").arg_min())
    return curve.filter((keep | (row == 0) | (row == pl.len() - 1)).over(slice_)).select(
        time_ms=(pl.col("time_ns") - start_ns) / 1e6, bytes="bytes"
    )


def _step_phases(linked: Linked, peak_ns: int | None) -> pl.DataFrame:
    step = _step_around(linked, NEVER if peak_ns is None else peak_ns)
    start_ns, end_ns = step.select("start_ns", "end_ns").row(0) if step.height else (0, 0)
    return linked.phases.filter(pl.col("start_ns") >= start_ns, pl.col("end_ns") <= end_ns).select(
        name=pl.col("phase").replace_strict(dict(enumerate(PHASES)), return_dtype=pl.String),
        start_ms=(pl.col("start_ns") - start_ns) / 1e6,
        end_ms=(pl.col("end_ns") - start_ns) / 1e6,
    )


def _followed_steps(ledger: _Ledger, per_step: pl.DataFrame) -> pl.DataFrame:
    steps = _of_stage(ledger.linked, per_step)
    if ledger.whole and not ledger.linked.meta.complete:
        # The ledger catches up at each window and at exit, which this run has not reached.
        steps = steps.filter(pl.col("observed").cum_max(reverse=True))
    return steps.with_columns(window=ledger.edges.search_sorted(steps["end_ns"]))


def _can_show_growth(ledger: _Ledger, per_step: pl.DataFrame) -> bool:
    steps = _followed_steps(ledger, per_step).filter(pl.col("observed") | ledger.whole)
    return steps.height > 3 and not (ledger.allocs["address"] == NONE).any()


def _leaks(ledger: _Ledger, per_step: pl.DataFrame) -> pl.DataFrame:
    blocks = ledger.blocks if _can_show_growth(ledger, per_step) else ledger.blocks.clear()
    return find_leaks(blocks, _followed_steps(ledger, per_step), ledger.whole)


def _out_of_memory(ledger: _Ledger) -> OutOfMemory | None:
    failures = ledger.table("ooms").sort("time_ns")
    if failures.is_empty():
        return None
    last, linked = failures.tail(1), ledger.linked
    time_ns, size, message = last.select("time_ns", "bytes", "message").row(0)
    located = linked.locate(
        last.select("time_ns", "stack", thread=pl.lit(linked.loop_thread, pl.Int64))
    )
    watching = ledger.whole or _step_around(linked, time_ns)["observed"].any()
    return OutOfMemory(
        device=ledger.device,
        at=_moment(linked, time_ns, located["stack"].item()),
        requested_bytes=None if size == NONE else size,
        message=message,
        count=failures.height,
        live=_snapshot(ledger, _live_blocks(ledger, time_ns)) if watching else None,
    )
