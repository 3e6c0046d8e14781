"""The device results of a run: the mean over its ranks, in milliseconds."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

import polars as pl

from torchblame.analysis.device.join import PLACE
from torchblame.analysis.device.reduce import WORK_SUMS, DeviceDetail
from torchblame.analysis.device.waits import HOST_BOUND_SHARE

SITE = ["file", "line", "function", "op", "phase"]


@dataclass(frozen=True)
class StepTime:
    """The mean step, at the devices' pace and with a rank's devices taken as one."""

    wall_ms: float
    idle_ms: float  # with nothing running
    starved_ms: float  # the part of `idle_ms` with nothing queued
    exposed_comm_ms: float  # with communication running, and no compute
    waiting_ms: float  # the loop's time in synchronisations

    @property
    def busy_ms(self) -> float:
        return self.wall_ms - self.idle_ms

    def share(self, ms: float) -> float:
        return ms / self.wall_ms if self.wall_ms else 0.0


@dataclass(repr=False)
class Device:
    """Sums over the recorded steps and over each rank's devices. Frames are sorted by cost.

    `SITE` columns say where the host was: `file`, `line` and `function` (null without stacks), the
    `op` that Python called (null outside operators) and the `phase`. Work whose launch is not
    there has none of them.
    """

    names: list[str]
    bound: Literal["host", "device"]
    step: StepTime
    devices: pl.DataFrame  # device, name, busy_ms; the mean over the ranks that have that number
    wall_ms: float
    busy_ms: float
    span_ms: float  # from the first activity to the last
    idle_ms: float
    starved_ms: float  # the time with nothing queued on any of a rank's devices
    comm_ms: float
    comm_overlap_ms: float
    launch_delay_ms: float | None  # the median, from a launch's return to its kernel's start
    unattributed_calls: float  # kernels whose launch is not there
    unattributed_ms: float

    kernels: pl.DataFrame  # name, calls, total_ms
    gaps: pl.DataFrame  # SITE, idle_ms, gaps; adds up to `starved_ms`
    launches: pl.DataFrame  # SITE, launches, launch_ms (in the calls), device_ms, delay_ms (mean)
    syncs: pl.DataFrame  # SITE, within, calls, wait_ms, idle_ms (of the device, once drained)
    waits: pl.DataFrame  # wait, SITE, calls, total_ms
    copies: pl.DataFrame  # name, SITE, calls, total_ms, bytes
    collectives: pl.DataFrame  # name, SITE, calls, total_ms, exposed_ms

    # Every kernel, copy and fill by name, type, attributed, in_step, SITE and module (root, path):
    # calls, total_ms, bytes, exposed_ms, launches, launch_ms, delay_ms (summed).
    work: pl.DataFrame

    @property
    def busy_share(self) -> float:
        return self.step.share(self.step.busy_ms)

    @property
    def exposed_comm_ms(self) -> float:
        return self.comm_ms - self.comm_overlap_ms

    @property
    def verdict(self) -> str:
        starved, exposed = map(self.step.share, (self.step.starved_ms, self.step.exposed_comm_ms))
        if self.bound == "host":
            waiting = min(self.step.share(self.step.waiting_ms), 1 - starved)
            turns = f", and the host waits for it {waiting:.0%}" * (waiting > HOST_BOUND_SHARE)
            return (
                f"The host limits the step: the GPU has nothing to run {starved:.0%} of the time"
                f"{turns}."
            )
        comm = f", {exposed:.0%} with communication alone" if exposed >= 0.1 else ""
        if self.busy_share < 1 - HOST_BOUND_SHARE:
            return (
                f"The GPU limits the step: it has work queued {1 - starved:.0%} of "
                f"the time, though kernels are seen for only {self.busy_share:.0%}."
            )
        return f"The GPU limits the step: it is busy {self.busy_share:.0%} of the time{comm}."


def merge_devices(details: Sequence[DeviceDetail | None]) -> Device | None:
    """A rank can have several details: one for each window of each restart."""
    parts = [detail for detail in details if detail is not None]
    if not parts:
        return None
    ranks = len({part.rank for part in parts})

    def mean_ms(field: str) -> float:
        return float(sum(getattr(part, field) for part in parts)) / ranks / 1e6

    def mean(table: str, keys: list[str], sums: list[str]) -> pl.DataFrame:
        return _mean([getattr(part, table) for part in parts], ranks, keys, sums)

    work = mean("work", ["name", "type", "attributed", "in_step", *PLACE], WORK_SUMS)
    kernels = work.filter(pl.col("type").is_in(["compute", "communication"]))
    unattributed = kernels.filter(~pl.col("attributed"))
    delays = [part.median_delay_ns for part in parts if part.median_delay_ns is not None]
    step = _mean_step(parts, ranks)
    # A device that did nothing in some window was idle there.
    devices = Counter(rank for rank, _ in {(part.rank, n) for part in parts for n in part.names})
    wall_ms = sum(part.wall_ns * devices[part.rank] for part in parts) / ranks / 1e6
    return Device(
        names=sorted({name for part in parts for name in part.names.values()}),
        bound="host" if step.share(step.starved_ms) > HOST_BOUND_SHARE else "device",
        step=step,
        devices=_devices(parts),
        wall_ms=wall_ms,
        busy_ms=mean_ms("busy_ns"),
        span_ms=_span_ns(parts) / ranks / 1e6,
        idle_ms=wall_ms - sum(sum(part.active_ns.values()) for part in parts) / ranks / 1e6,
        starved_ms=mean_ms("starved_ns"),
        comm_ms=mean_ms("comm_ns"),
        comm_overlap_ms=mean_ms("comm_overlap_ns"),
        launch_delay_ms=statistics.median(delays) / 1e6 if delays else None,
        unattributed_calls=float(unattributed["calls"].sum()),
        unattributed_ms=float(unattributed["total_ms"].sum()),
        kernels=ranked(kernels, ["name"], ["calls", "total_ms"], "total_ms"),
        gaps=mean("idle", SITE, ["idle_ns", "gaps"]),
        launches=_launches(work),
        syncs=mean("syncs", [*SITE, "within"], ["wait_ns", "idle_ns", "calls"]),
        waits=mean("waits", ["wait", *SITE], ["total_ns", "calls"]),
        copies=ranked(
            work.filter(type="copy"), ["name", *SITE], ["calls", "total_ms", "bytes"], "total_ms"
        ),
        collectives=ranked(
            work.filter(type="communication"),
            ["name", *SITE],
            ["calls", "total_ms", "exposed_ms"],
            "exposed_ms",
        ),
        work=work.sort("total_ms", descending=True, maintain_order=True),
    )


def device_json(device: Device | None) -> dict[str, Any] | None:
    """The report's `device` key. Kernels have a key of their own."""
    if device is None:
        return None
    values = {field.name: getattr(device, field.name) for field in fields(device)}
    values["step"] = asdict(device.step)
    return {
        key: value.to_dicts() if isinstance(value, pl.DataFrame) else value
        for key, value in values.items()
        if key not in ("kernels", "work")
    }


def _mean_step(parts: list[DeviceDetail], ranks: int) -> StepTime:
    """A trace with no steps counts as one."""
    sums = {name: sum(part.in_steps[name] for part in parts) for name in parts[0].in_steps}
    names = (field.name.removesuffix("_ms") for field in fields(StepTime))
    return StepTime(*(sums[name] / (sums["steps"] or ranks) / 1e6 for name in names))


def _devices(parts: list[DeviceDetail]) -> pl.DataFrame:
    rows = [
        (f"cuda:{device}", part.names[device], part.rank, busy_ns / 1e6)
        for part in parts
        for device, busy_ns in part.busy_by_device.items()
    ]
    return (
        pl.DataFrame(rows, ["device", "name", "rank", "busy_ms"], orient="row")
        .group_by("device", maintain_order=True)
        .agg(pl.first("name"), pl.sum("busy_ms") / pl.n_unique("rank"))
    )


def _span_ns(parts: list[DeviceDetail]) -> int:
    times = defaultdict(list)
    for part in parts:
        for device, extent in part.extents.items():
            times[device].append(extent)
    return sum(max(end for _, end in found) - min(found)[0] for found in times.values())


def _mean(tables: list[pl.DataFrame], ranks: int, keys: list[str], sums: list[str]) -> pl.DataFrame:
    """Sorted by the first of `sums`."""
    summed = ranked(pl.concat(tables, how="vertical_relaxed"), keys, sums, sums[0])
    return summed.select(
        *keys,
        *(
            (pl.col(column) / ranks / 1e6).alias(column.removesuffix("_ns") + "_ms")
            if column.endswith("_ns")
            else pl.col(column) / ranks
            for column in sums
        ),
    )


def ranked(rows: pl.DataFrame, keys: list[str], sums: list[str], by: str) -> pl.DataFrame:
    # Rounded to a picosecond, or the order of adding would decide ties and last digits.
    summed = rows.group_by(keys).agg(pl.col(sums).sum().round(9))
    return summed.sort(by, *keys, descending=[True] + [False] * len(keys), nulls_last=True)


def _launches(work: pl.DataFrame) -> pl.DataFrame:
    sums = ["launches", "launch_ms", "total_ms", "delay_ms", "calls"]
    return ranked(work.filter("attributed"), SITE, sums, "launches").select(
        *SITE,
        "launches",
        "launch_ms",
        device_ms="total_ms",
        delay_ms=pl.col("delay_ms") / pl.col("calls"),
    )
