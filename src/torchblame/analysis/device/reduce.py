"""Sums one process's device activity into small tables."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import covered, total, union_of
from torchblame.analysis.device.join import (
    BLAME,
    device_windows,
    is_counted,
    join_kernels,
    name_matches,
    sum_by_place,
)
from torchblame.analysis.device.waits import idle_by_place, starved_gaps, syncs_by_place
from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.model.intervals import Intervals, subtract
from torchblame.analysis.model.stages import Linked, Notice, Part
from torchblame.store.schema import KernelKind

WORK_SUMS = ["calls", "total_ns", "bytes", "exposed_ns", "launches", "launch_ns", "delay_ns"]


@dataclass
class DeviceDetail:
    """Times are summed over the process's devices."""

    rank: int
    devices: list[str]
    wall_ns: int
    busy_ns: int
    extents: dict[tuple[str, int], tuple[int, int]]  # by process and device: first start, last end
    idle_ns: int
    starved_ns: int
    comm_ns: int
    comm_overlap_ns: int
    median_delay_ns: float | None
    work: pl.DataFrame  # name, type, attributed, PLACE, WORK_SUMS
    idle: pl.DataFrame
    syncs: pl.DataFrame


def reduce_device(linked: Linked) -> Part:
    """`detail` is None where no device activity was collected in the reported steps."""
    if not linked.process.tables["kernels"].num_rows:
        return Part(None, None, _not_captured(linked))
    everything = join_kernels(linked)
    windows, scale = device_windows(linked), _scale(linked)
    if everything.is_empty() or not total(windows):
        return Part(None)

    totals = Counter[str]()
    counted, all_gaps, devices, extents = [], [], [], {}
    for device in everything["device"].unique().sort():
        here = _where(everything, everything["device"] == device)
        here = here.with_columns(_shares(here))
        kernels = _where(here, here["recorded"])
        idle = subtract(windows, union_of(here))
        totals["wall_ns"] += total(windows)
        totals["idle_ns"] += total(idle)
        totals["busy_ns"] += int(kernels["busy_ns"].sum())
        totals["comm_ns"] += int(kernels["comm_ns"].sum())
        totals["comm_overlap_ns"] += int((kernels["comm_ns"] - kernels["exposed_ns"]).sum())
        counted.append(kernels.drop("busy_ns", "comm_ns"))
        all_gaps.append(starved_gaps(here, idle))
        devices.append(linked.meta.devices.get(f"cuda:{device}") or f"cuda:{device}")
        if kernels.height:
            extent = kernels.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
            extents[linked.meta.id, device] = extent

    kernels, starved = pl.concat(counted), pl.concat(all_gaps)
    duration = pl.col("end_ns") - pl.col("start_ns")
    totals["starved_ns"] = starved.select(duration.sum()).item()
    detail = DeviceDetail(
        rank=linked.meta.rank or 0,
        devices=devices,
        extents=extents,
        median_delay_ns=kernels.select(_delay().median()).item(),
        work=_work(linked, kernels).with_columns(pl.col(WORK_SUMS) * scale),
        idle=_scaled(idle_by_place(linked, starved), scale),
        syncs=_scaled(syncs_by_place(linked, everything, starved, windows), scale),
        **{key: round(ns * scale) for key, ns in totals.items()},
    )
    charges = kernels.select(*BLAME, device_ns=duration if scale == 1 else _times(duration, scale))
    return Part(detail, charges, _warnings(linked, kernels, scale))


def _where(rows: pl.DataFrame, mask: pl.Series) -> pl.DataFrame:
    return rows if mask.all() else rows.filter(mask)


def _delay() -> pl.Expr:
    return (pl.col("start_ns") - pl.col("launched_ns")).clip(lower_bound=0)


def _shares(kernels: pl.DataFrame) -> pl.DataFrame:
    """What each kernel adds to its device's busy, communication and exposed time.

    A moment belongs to the first kernel that covers it, so these add up over any choice of kernels.
    """
    times = kernels.select("start_ns", "end_ns", "activity", "comm")
    is_compute = (pl.col("activity") == int(KernelKind.KERNEL)) & ~pl.col("comm")
    comm, is_comm = _not_yet_covered(times.filter("comm")), times["comm"].to_numpy()
    comm_ns, exposed_ns = np.zeros((2, times.height), np.int64)
    comm_ns[is_comm] = comm.length
    exposed_ns[is_comm] = comm.length - covered(union_of(times.filter(is_compute)), comm)
    busy_ns = _not_yet_covered(times).length
    return pl.DataFrame({"busy_ns": busy_ns, "comm_ns": comm_ns, "exposed_ns": exposed_ns})


def _not_yet_covered(times: pl.DataFrame) -> Intervals:
    ends = times["end_ns"].to_numpy()
    reached = np.r_[np.iinfo(np.int64).min, np.maximum.accumulate(ends)][:-1]
    return Intervals(np.minimum(np.maximum(times["start_ns"].to_numpy(), reached), ends), ends)


def _work(linked: Linked, kernels: pl.DataFrame) -> pl.DataFrame:
    attributed = pl.col("thread").is_not_null()
    launches = attributed & pl.col("correlation").is_first_distinct()
    rows = kernels.select(
        *("name", "activity", "comm", "op", "stack", "phase", "exposed_ns"),
        attributed=attributed,
        calls=pl.lit(1, pl.Int32),
        total_ns=pl.col("end_ns") - pl.col("start_ns"),
        bytes=pl.col("bytes").clip(lower_bound=0),
        launches=launches.cast(pl.Int32),
        launch_ns=pl.when(launches).then(pl.col("launched_ns") - pl.col("launch_ns")).otherwise(0),
        delay_ns=_delay().fill_null(0),
    )
    rows = share_out(linked, rows.with_columns(pl.col(WORK_SUMS).cast(pl.Float64)), WORK_SUMS)
    work = sum_by_place(linked, rows, ["name", "activity", "comm", "attributed"], WORK_SUMS)
    types = pl.Series(["compute", "copy", "fill"]).gather(work["activity"])
    return work.with_columns(
        linked.text(work["name"]),
        pl.when("attributed").then("phase"),
        type=pl.when("comm").then(pl.lit("communication")).otherwise(types),
    ).drop("activity", "comm")


def _scale(linked: Linked) -> float:
    """Device activity may be collected in only some recorded steps, yet sums are over all."""
    recorded = linked.steps.filter("recorded")
    collected = int(recorded["device"].sum())
    return recorded.height / collected if collected else 1.0


def _times(values: pl.Expr, scale: float) -> pl.Expr:
    return (values * scale).round().cast(pl.Int64)


def _scaled(table: pl.DataFrame, scale: float) -> pl.DataFrame:
    figures = pl.selectors.integer() - pl.selectors.by_name("line")
    return table.with_columns(figures.cast(pl.Float64) * scale)


def _not_captured(linked: Linked) -> list[Notice]:
    count = linked.table("launches").select(name_matches(linked, "Launch").sum()).item()
    message = (
        f"{count:,} kernels were launched, but their times on the device were not captured, so "
        "there are no device figures. Check that CUPTI (or roctracer) is installed and permitted."
    )
    return [Notice("device-not-captured", message)] if count else []


def _launches_without_kernels(linked: Linked, kernels: pl.DataFrame) -> int:
    """Leaves out the first and last ones, whose kernels may lie outside the recording."""
    first, last = kernels["launch_ns"].min(), kernels["launch_ns"].max()
    if first is None:
        return 0
    launches = linked.table("launches").filter(name_matches(linked, "GraphLaunch|LaunchKernel"))
    launches = launches.filter(
        pl.col("start_ns").is_between(pl.lit(first), pl.lit(last)),
        is_counted(device_windows(linked), launches["start_ns"]),
    )
    return int((~launches["correlation"].is_in(kernels["correlation"].implode())).sum())


def _warnings(linked: Linked, kernels: pl.DataFrame, scale: float) -> list[Notice]:
    warnings = []
    if count := _launches_without_kernels(linked, kernels):
        message = (
            f"The kernels of {count:,} launches were not captured (old drivers miss those inside "
            "CUDA graphs), so the device was busier than it seems."
        )
        warnings.append(Notice("kernels-missing", message))
    if count := int(kernels["overran"].sum()):
        name = linked.text(kernels.filter("overran")["name"].head(1))[0]
        message = (
            f"{count:,} of the kernels (first: {name[:60]}) ran across later ones on the same "
            "stream, so their times are doubtful. Any that outlasted the whole trace now ends "
            "where the next one starts."
        )
        warnings.append(Notice("kernel-overrun", message))
    if scale != 1:
        steps = linked.recorded_steps
        message = (
            f"Device activity was collected in {round(steps / scale)} of the {steps} recorded "
            "steps. Its sums are scaled up to all of them, so that figures per step hold."
        )
        warnings.append(Notice("device-scaled", message))
    return warnings
