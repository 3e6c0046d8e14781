"""Sums one process's device activity into small tables."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import covered, total, union_of
from torchblame.analysis.device.join import (
    BLAME,
    IS_COMPUTE,
    as_paced,
    device_scale,
    device_windows,
    join_kernels,
    paced_windows,
    sum_by_place,
    weights_of,
)
from torchblame.analysis.device.notices import doubts, not_captured
from torchblame.analysis.device.phases import paced_phases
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
    in_steps: dict[str, float]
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
    everything, windows = linked.once(join_kernels), linked.once(paced_windows)
    on_host, on_device = linked.once(device_windows), as_paced(windows)
    if everything.is_empty() or not total(on_host):
        return Part(None)
    collected = windows.filter("collected")
    collected = collected.with_columns(weights_of(linked, collected["step"]))

    counted, busy_ns, active_ns, extents = [], {}, {}, {}
    for device in everything["device"].unique().sort():
        here = _where(everything, everything["device"] == device)
        kernels = _where(here.with_columns(_shares(here)), here["recorded"])
        counted.append(kernels := kernels.with_columns(weights_of(linked, kernels["step"])))
        busy_ns[device] = _weighed(kernels, "busy_ns")
        active_ns[device] = _time_in(collected, union_of(here))
        if kernels.height:
            extent = kernels.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
            extents[linked.meta.id, device] = extent
    kernels = pl.concat(counted)

    # While one device has work, the others wait for it and not for the host.
    idle = subtract(on_device, union_of(everything))
    gaps = starved_gaps(everything, idle)
    starved, blocked = union_of(gaps), linked.once(blocking_calls)
    syncs = blocked.filter("sync", pl.col("step") != NONE, owner=linked.loop_thread)
    detail = DeviceDetail(
        rank=linked.meta.rank or 0,
        names={n: linked.meta.devices.get(f"cuda:{n}") or f"cuda:{n}" for n in busy_ns},
        busy_by_device=busy_ns,
        wall_ns=_time_in(collected, on_device),
        extents=extents,
        active_ns=active_ns,
        starved_ns=_time_in(collected, starved),
        comm_ns=_weighed(kernels, "comm_ns"),
        comm_overlap_ns=_weighed(kernels, "comm_ns") - _weighed(kernels, "exposed_ns"),
        median_delay_ns=kernels.select(_delay().median()).item(),
        in_steps=_in_steps(linked, collected, everything, idle, starved)
        | {"waiting": _weighed(syncs.with_columns(weights_of(linked, syncs["step"])), "wait_ns")},
        work=_work(linked, kernels),
        idle=idle_by_place(linked, gaps),
        syncs=syncs_by_place(linked, blocked, everything, gaps),
        waits=waits_by_place(linked, on_host),
    )
    duration, scale = pl.col("end_ns") - pl.col("start_ns"), device_scale(linked)
    charges = kernels.select(*BLAME, device_ns=(duration * scale).round().cast(pl.Int64))
    as_one = everything.with_columns(busy_ns=_not_yet_covered(everything).length)
    phases = paced_phases(linked, windows, as_one, blocked, starved)
    return Part(detail, charges, doubts(linked, kernels, scale), phases)


def _weighed(rows: pl.DataFrame, column: str) -> int:
    return round(rows["weight"].dot(rows[column]) or 0)


def _time_in(windows: pl.DataFrame, cover: Intervals) -> int:
    """How much of `cover` lies in these rows of `paced_windows`, by their `weight`."""
    paced = Intervals(windows["begin_ns"].to_numpy(), windows["finish_ns"].to_numpy())
    return round(float(windows["weight"].to_numpy() @ covered(cover, paced)))


def _in_steps(
    linked: Linked,
    windows: pl.DataFrame,
    kernels: pl.DataFrame,
    idle: Intervals,
    starved: Intervals,
) -> dict[str, float]:
    """A trace also holds what was queued before it began, which is no step's."""
    windows, comm = windows.filter(pl.col("step") != NONE), union_of(kernels.filter("comm"))
    exposed = subtract(comm, union_of(kernels.filter(IS_COMPUTE))) if len(comm.start) else comm
    parts = {"wall": as_paced(windows), "idle": idle, "starved": starved, "exposed_comm": exposed}
    steps = linked.steps[windows["step"]]
    # A step that is read in several windows counts in its last.
    is_step = (steps["found_by"] != "run") & (steps["end_ns"] == windows["end_ns"])
    times = {name: _time_in(windows, part) for name, part in parts.items()}
    return {"steps": float(windows["weight"].filter(is_step).sum()), **times}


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
        *("name", "activity", "comm", "op", "stack", "phase", "step", "exposed_ns", "in_step"),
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
