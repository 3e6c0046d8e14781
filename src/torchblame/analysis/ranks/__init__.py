"""Compares ranks. Each is first reduced to small tables on its own."""

from collections import Counter
from dataclasses import dataclass

import polars as pl

from torchblame.analysis.device import reduce_device
from torchblame.analysis.model.analysis import Analysis, Job
from torchblame.analysis.model.stages import PHASES, Linked, Notice, Outline, Part, Reduced
from torchblame.analysis.ranks.collectives import (
    Collectives,
    clock_offsets,
    connected_ranks,
    find_collectives,
    joined,
    match,
    seen_steps,
    waiting,
)
from torchblame.analysis.ranks.straggler import Straggler, find_straggler
from torchblame.analysis.ranks.traffic import find_traffic
from torchblame.analysis.time.costs import total

__all__ = ["RANKS", "Ranks", "Straggler", "reduce_rank"]

_DEVICE_FIGURES = {
    "device_busy_ms": "busy_ns",
    "comm_ms": "comm_ns",
    "comm_overlap_ms": "comm_overlap_ns",
}
_COLLECTIVE_OP = r"c10d|record_param_comms|^[nr]ccl"
_LENGTH_MS = (pl.col("finish_ns") - pl.col("begin_ns")) / 1e6


@dataclass(frozen=True)
class RankDetail:
    collectives: Collectives
    device_ns: dict[str, int | None]


@dataclass(frozen=True)
class Ranks:
    # rank, median_ms, and sums over the rank's recorded steps: wait_ms, device_busy_ms, comm_ms,
    # comm_overlap_ms.
    table: pl.DataFrame
    recorded_steps: dict[int, int]  # by rank: what to divide its sums by
    # rank, name, total_ms, and the part of that in which the host stood waiting for others:
    # wait_ms. Both per step.
    phases: pl.DataFrame
    # file, line, wait_ms: where hosts stand waiting for others, per step and as a mean over ranks.
    wait_lines: pl.DataFrame
    traffic: pl.DataFrame  # `Run.collectives`
    straggler: Straggler | None
    # By `ProcessMeta.id`: add to a main process's times to get Unix time on the first rank's clock.
    clock_offsets_ns: dict[str, int]
    warnings: list[Notice]


def reduce_rank(linked: Linked) -> Part[RankDetail]:
    device = linked.once(reduce_device).detail
    figures = {
        key: getattr(device, name) if device else None for key, name in _DEVICE_FIGURES.items()
    }
    return Part(RankDetail(find_collectives(linked, bool(figures["comm_ms"])), figures))


def _gather(process: Outline, windows: list[RankDetail]) -> Part[RankDetail]:
    figures = {}
    for key in _DEVICE_FIGURES:
        known = [ns for window in windows if (ns := window.device_ns[key]) is not None]
        figures[key] = sum(known) if known else None
    return Part(RankDetail(joined([window.collectives for window in windows]), figures))


def _compare(job: Job, details: list[RankDetail]) -> Ranks:
    """Several processes share a rank after a restart."""
    processes = job.processes
    steps = pl.concat(
        [p.steps.with_columns(process=index, rank=p.rank) for index, p in enumerate(processes)],
        how="diagonal_relaxed",
    ).with_columns(repeat=pl.int_range(pl.len()).over("rank", "step"))
    recorded = dict(steps.group_by("rank").agg(pl.col("recorded").sum().clip(1)).iter_rows())
    collectives = pl.concat(
        [detail.collectives.calls.with_columns(process=i) for i, detail in enumerate(details)]
    )
    numbered = steps.select("process", "step", "rank", "repeat").unique(["process", "step"])
    collectives = collectives.join(numbered, on=["process", "step"])
    seen, weight = seen_steps(collectives)
    matched = match(seen)
    waits = _waits(details, matched)
    per_step = waits.group_by("rank", "repeat", "step").agg(pl.sum("stall_ms"))
    waits = waits.with_columns(pl.col("wait_ms", "stall_ms") * weight)

    table = _table(processes, details, steps, waits)
    step_ms = table.select(pl.median("median_ms")).item() or 0.0
    per_step_costs = pl.concat(_costs_per_step(part, recorded) for part in job.rank_costs)
    stragglers = (
        find_straggler(per_step.filter(among), step_ms, per_step_costs.filter(among))
        for among in (pl.col("rank").is_in(ranks) for ranks in connected_ranks(matched))
    )
    offsets = clock_offsets(matched, [p.meta.epoch_offset_ns for p in processes])
    return Ranks(
        table=table,
        recorded_steps=recorded,
        phases=_phases(processes, details, waits, recorded),
        wait_lines=_wait_lines(waits, recorded),
        traffic=find_traffic(collectives, matched),
        straggler=max(filter(None, stragglers), key=lambda slow: slow.loss_ms, default=None),
        clock_offsets_ns={p.meta.id: ns for p, ns in zip(processes, offsets, strict=True)},
        warnings=_warnings(processes, matched),
    )


RANKS = Analysis(
    name="ranks",
    reduce=reduce_rank,
    gather=_gather,
    merge=_compare,
    warnings=lambda ranks: ranks.warnings,
)


def _waits(details: list[RankDetail], matched: pl.DataFrame) -> pl.DataFrame:
    """`wait_ms`, and the part of it with nothing computed, `stall_ms`, by rank, step and place."""
    schema = {
        **dict.fromkeys(["rank", "repeat", "step", "phase", "line"], pl.Int64),
        "file": pl.String,
        **dict.fromkeys(["wait_ms", "stall_ms"], pl.Float64),
    }
    found = [pl.DataFrame(schema=schema)] + [
        waiting(own, details[index].collectives) for (index,), own in matched.group_by("process")
    ]
    return (
        pl.concat(found, how="diagonal_relaxed")
        .group_by("rank", "repeat", "step", "phase", "file", "line")
        .agg(pl.sum("wait_ms", "stall_ms"))
    )


def _wait_lines(waits: pl.DataFrame, steps: dict[int, int]) -> pl.DataFrame:
    each_ms = (
        pl.col("stall_ms") / pl.col("rank").replace_strict(steps, default=1) / len(steps or [0])
    )
    lines = waits.drop_nulls("file").group_by("file", "line").agg(wait_ms=each_ms.sum())
    return lines.filter(pl.col("wait_ms") > 0).sort("wait_ms", "file", "line", descending=True)


def _table(
    processes: list[Reduced], details: list[RankDetail], steps: pl.DataFrame, waits: pl.DataFrame
) -> pl.DataFrame:
    finished = pl.col("found_by") != "error"
    medians = steps.group_by("rank").agg(
        median_ms=pl.coalesce(
            _LENGTH_MS.filter(finished, ~pl.col("warmup")).median(),
            _LENGTH_MS.filter(finished).median(),
        )
    )
    figures = pl.col(list(_DEVICE_FIGURES))
    device = pl.DataFrame(
        [{"rank": p.rank, **d.device_ns} for p, d in zip(processes, details, strict=True)],
        schema=dict.fromkeys(["rank", *_DEVICE_FIGURES], pl.Int64),
    )
    return (
        device.group_by("rank")
        .agg(pl.when(figures.count() > 0).then(figures.sum() / 1e6))
        .join(medians, on="rank", how="left")
        .join(waits.group_by("rank").agg(pl.sum("wait_ms")), on="rank", how="left")
        .select("rank", "median_ms", "wait_ms", figures)
        .sort("rank")
    )


def _phases(
    processes: list[Reduced], details: list[RankDetail], waits: pl.DataFrame, steps: dict[int, int]
) -> pl.DataFrame:
    totals: Counter[tuple[int, int]] = Counter()
    for process in processes:
        for phase, total_ns in process.step_phases.select("phase", "total_ns").iter_rows():
            totals[process.rank, phase] += total_ns
    waited = waits.group_by("rank", "phase").agg(pl.sum("stall_ms"))
    stalls = {(rank, phase): ms for rank, phase, ms in waited.iter_rows()}
    on_host = set(waits["rank"]) - {
        p.rank for p, d in zip(processes, details, strict=True) if d.collectives.on_device
    }
    rows = [
        (
            rank,
            name,
            totals[rank, phase] / 1e6 / count,
            stalls.get((rank, phase), 0.0) / count if rank in on_host else None,
        )
        for rank, count in sorted(steps.items())
        for phase, name in enumerate(PHASES)
    ]
    schema = {"rank": pl.Int64, "name": pl.String, "total_ms": pl.Float64, "wait_ms": pl.Float64}
    return pl.DataFrame(rows, schema, orient="row")


def _costs_per_step(costs: pl.DataFrame, steps: dict[int, int]) -> pl.DataFrame:
    # `Run.costs` is divided by the number of ranks.
    scale = len(steps) / pl.col("rank").replace_strict(steps, default=1)
    # The others' waiting would hide the straggler's extra work on the same line.
    waits = pl.col("op").str.contains(_COLLECTIVE_OP).fill_null(False)
    own = costs.filter(pl.col("process") == "main", ~waits).with_columns(
        total_ms=pl.col("total_ms") * scale,
        kernel_ms=pl.sum_horizontal("device_ms", "device_backward_ms") * scale,
    )
    by_line = own.group_by("rank", "file", "line", "function", "phase", maintain_order=True)
    return by_line.agg(total(["total_ms", "kernel_ms"]))


def _warnings(processes: list[Reduced], matched: pl.DataFrame) -> list[Notice]:
    present = {process.rank for process in processes}
    world = max(process.meta.world_size or 1 for process in processes)
    notices = []
    if len(present) < world:
        message = (
            f"this covers {len(present)} of {world} ranks, so waiting for the others is not seen. "
            "To compare them all, record every rank and pass every host's folder."
        )
        notices.append(Notice("ranks-missing", message))
    if len(present) > 1 and matched.is_empty() and any(p.steps.height for p in processes):
        message = (
            "the ranks share no collective in a recorded step, so their waiting is unknown. "
            "Record the same steps on every rank and, on GPUs, with device activity."
        )
        notices.append(Notice("ranks-unmatched", message))
    return notices
