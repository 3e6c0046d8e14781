"""Sums one process's device activity into small tables."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import covered, total, union_of
from torchblame.analysis.device.join import (
    BLAME,
    IS_COMPUTE,
    as_paced,
    device_windows,
    join_kernels,
    paced_windows,
    sum_by_place,
)
from torchblame.analysis.device.notices import doubts, not_captured
from torchblame.analysis.device.phases import paced_phases
from torchblame.analysis.device.rates import flop_charges
from torchblame.analysis.device.waits import (
    blocking_calls,
    idle_by_place,
    starved_gaps,
    syncs_by_place,
    waits_by_place,
)
from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.model.intervals import Intervals, subtract
from torchblame.analysis.model.stages import Linked, Part
from torchblame.store.schema import NONE

WORK_SUMS = ["calls", "total_ns", "bytes", "exposed_ns", "launches", "launch_ns", "delay_ns"]


@dataclass
class DeviceDetail:
    """One window of one process. Times are summed over its devices."""

    rank: int
    names: dict[int, str]  # by device
    busy_by_device: dict[int, int]
    wall_ns: int  # once, however many devices there are
    extents: dict[tuple[str, int], tuple[int, int]]  # by process and device: first start, last end
    active_ns: dict[int, int]  # by device: the part of `wall_ns` with anything running
    starved_ns: int  # with nothing queued on any device
    comm_ns: int
    comm_overlap_ns: int
    median_delay_ns: float | None
    # Of the steps alone, with the devices taken as one: `steps`, and the fields of `StepTime`.
    in_steps: Counter[str]
    work: pl.DataFrame  # name, type, attributed, in_step, PLACE, WORK_SUMS
    idle: pl.DataFrame
    syncs: pl.DataFrame
    waits: pl.DataFrame

    @property
    def busy_ns(self) -> int:
        return sum(self.busy_by_device.values())


def reduce_device(linked: Linked) -> Part[DeviceDetail | None]:
    """`detail` is None where no device activity was collected in the reported steps."""
    if not linked.process.tables["kernels"].num_rows:
        return Part(None, None, not_captured(linked))
    everything, windows = join_kernels(linked), paced_windows(linked)
    on_host, on_device, scale = device_windows(linked), as_paced(windows), _scale(linked)
    if everything.is_empty() or not total(on_host):
        return Part(None)

    counted, busy_ns, active_ns, extents = [], {}, {}, {}
    for device in everything["device"].unique().sort():
        here = _where(everything, everything["device"] == device)
        kernels = _where(here.with_columns(_shares(here)), here["recorded"])
        counted.append(kernels)
        busy_ns[device] = round(int(kernels["busy_ns"].sum()) * scale)
        active_ns[device] = round(int(covered(union_of(here), on_device).sum()) * scale)
        if kernels.height:
            extent = kernels.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
            extents[linked.meta.id, device] = extent
    kernels = pl.concat(counted)

    # While one device has work, the others wait for it and not for the host.
    idle = subtract(on_device, union_of(everything))
    starved = starved_gaps(everything, idle)
    blocked = blocking_calls(linked, everything, on_host)
    as_one = everything.with_columns(busy_ns=_not_yet_covered(everything).length)
    comm_ns = int(kernels["comm_ns"].sum())
    detail = DeviceDetail(
        rank=linked.meta.rank or 0,
        names={n: linked.meta.devices.get(f"cuda:{n}") or f"cuda:{n}" for n in busy_ns},
        busy_by_device=busy_ns,
        wall_ns=round(total(on_device) * scale),
        extents=extents,
        active_ns=active_ns,
        starved_ns=round(total(union_of(starved)) * scale),
        comm_ns=round(comm_ns * scale),
        comm_overlap_ns=round((comm_ns - int(kernels["exposed_ns"].sum())) * scale),
        median_delay_ns=kernels.select(_delay().median()).item(),
        in_steps=_in_steps(linked, windows, everything, idle, union_of(starved)),
        work=_work(linked, kernels).with_columns(pl.col(WORK_SUMS) * scale),
        idle=_scaled(idle_by_place(linked, starved), scale),
        syncs=_scaled(syncs_by_place(linked, blocked, everything, starved), scale),
        waits=_scaled(waits_by_place(linked, on_host), scale),
    )
    duration = pl.col("end_ns") - pl.col("start_ns")
    charges = kernels.select(*BLAME, device_ns=duration if scale == 1 else _times(duration, scale))
    if linked.meta.shapes:
        charges = pl.concat([charges, flop_charges(linked, charges)], how="diagonal")
    phases = paced_phases(linked, windows, as_one, blocked)
    return Part(detail, charges, doubts(linked, kernels, scale), phases)


def _in_steps(
    linked: Linked,
    windows: pl.DataFrame,
    kernels: pl.DataFrame,
    idle: Intervals,
    starved: Intervals,
) -> Counter[str]:
    """A trace also holds what was queued before it began, which is no step's."""
    windows = windows.filter("collected", pl.col("step") != NONE)
    steps, comm = as_paced(windows), union_of(kernels.filter("comm"))
    exposed = subtract(comm, union_of(kernels.filter(IS_COMPUTE))) if len(comm.start) else comm
    parts = {"idle": idle, "starved": starved, "exposed_comm": exposed}
    return Counter(
        steps=int((linked.steps["found_by"].gather(windows["step"]) != "run").sum()),
        wall=total(steps),
        **{name: int(covered(part, steps).sum()) for name, part in parts.items()},
    )


def _where(rows: pl.DataFrame, mask: pl.Series) -> pl.DataFrame:
    return rows if mask.all() else rows.filter(mask)


def _delay() -> pl.Expr:
    return (pl.col("start_ns") - pl.col("launched_ns")).clip(lower_bound=0)


def _shares(kernels: pl.DataFrame) -> pl.DataFrame:
    """What each kernel adds to its device's busy, communication and exposed time.

    A moment belongs to the first kernel that covers it, so these add up over any choice of kernels.
    """
    times = kernels.select("start_ns", "end_ns", "activity", "comm")
    comm, is_comm = _not_yet_covered(times.filter("comm")), times["comm"].to_numpy()
    comm_ns, exposed_ns = np.zeros((2, times.height), np.int64)
    comm_ns[is_comm] = comm.length
    exposed_ns[is_comm] = comm.length - covered(union_of(times.filter(IS_COMPUTE)), comm)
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
        *("name", "activity", "comm", "op", "stack", "phase", "exposed_ns", "in_step"),
        attributed=attributed,
        calls=pl.lit(1, pl.Int32),
        total_ns=pl.col("end_ns") - pl.col("start_ns"),
        bytes=pl.col("bytes").clip(lower_bound=0),
        launches=launches.cast(pl.Int32),
        launch_ns=pl.when(launches).then(pl.col("launched_ns") - pl.col("launch_ns")).otherwise(0),
        delay_ns=_delay().fill_null(0),
    )
    rows = share_out(linked, rows.with_columns(pl.col(WORK_SUMS).cast(pl.Float64)), WORK_SUMS)
    keys = ["name", "activity", "comm", "attributed", "in_step"]
    work = sum_by_place(linked, rows, keys, WORK_SUMS)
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
