"""The device results of a run: the mean over its ranks, in milliseconds."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import polars as pl

from torchblame.analysis.device.join import PLACE
from torchblame.analysis.device.reduce import WORK_SUMS, DeviceDetail

# With less of its time spent waiting than this, faster kernels gain more than a faster host.
HOST_BOUND_SHARE = 1 / 3
SITE = ["file", "line", "function", "op", "phase"]


@dataclass(repr=False)
class Device:
    """Sums over the recorded steps and over each rank's devices. Frames are sorted by cost.

    `SITE` columns say where the host was: `file`, `line` and `function` (null without stacks), the
    `op` that Python called (null outside operators) and the `phase`. Work whose launch is not
    there has none of them.
    """

    names: list[str]
    bound: Literal["host", "device"]
    wall_ms: float
    busy_ms: float
    span_ms: float  # from the first activity to the last
    idle_ms: float
    starved_ms: float  # the part of `idle_ms` with nothing queued
    comm_ms: float
    comm_overlap_ms: float
    launch_delay_ms: float | None  # the median, from a launch's return to its kernel's start
    unattributed_calls: float  # kernels whose launch is not there
    unattributed_ms: float

    kernels: pl.DataFrame  # name, calls, total_ms
    gaps: pl.DataFrame  # SITE, idle_ms, gaps; adds up to `starved_ms`
    launches: pl.DataFrame  # SITE, launches, launch_ms (in the calls), device_ms, delay_ms (mean)
    syncs: pl.DataFrame  # SITE, calls, wait_ms, idle_ms (of the device, once drained)
    copies: pl.DataFrame  # name, SITE, calls, total_ms, bytes
    collectives: pl.DataFrame  # name, SITE, calls, total_ms, exposed_ms

    # Every kernel, copy and fill by name, type, attributed, SITE and module (root, path):
    # calls, total_ms, bytes, exposed_ms, launches, launch_ms, delay_ms (summed).
    work: pl.DataFrame

    @property
    def busy_share(self) -> float:
        return 1 - self.idle_ms / self.wall_ms if self.wall_ms else 0.0

    @property
    def exposed_comm_ms(self) -> float:
        return self.comm_ms - self.comm_overlap_ms

    @property
    def verdict(self) -> str:
        wall = self.wall_ms or 1.0
        if self.bound == "host":
            return (
                f"The host limits the step: the GPU has nothing to run "
                f"{self.starved_ms / wall:.0%} of the time."
            )
        exposed = self.exposed_comm_ms / wall
        comm = f", {exposed:.0%} with communication alone" if exposed >= 0.1 else ""
        if self.busy_share < 1 - HOST_BOUND_SHARE:
            return (
                f"The GPU limits the step: it has work queued {1 - self.starved_ms / wall:.0%} of "
                f"the time, though kernels are seen for only {self.busy_share:.0%}."
            )
        return f"The GPU limits the step: it is busy {self.busy_share:.0%} of the time{comm}."


def merge_devices(details: Sequence[DeviceDetail | None]) -> Device | None:
    """A rank can have several details: one for each restart, or each slice of a long trace."""
    parts = [detail for detail in details if detail is not None]
    if not parts:
        return None
    ranks = len({part.rank for part in parts})

    def mean_ms(field: str) -> float:
        return float(sum(getattr(part, field) for part in parts)) / ranks / 1e6

    work = _mean(
        [part.work for part in parts], ranks, ["name", "type", "attributed", *PLACE], WORK_SUMS
    )
    kernels = work.filter(pl.col("type").is_in(["compute", "communication"]))
    unattributed = kernels.filter(~pl.col("attributed"))
    delays = [part.median_delay_ns for part in parts if part.median_delay_ns is not None]
    host_bound = mean_ms("starved_ns") > HOST_BOUND_SHARE * mean_ms("wall_ns")
    return Device(
        names=sorted({name for part in parts for name in part.devices}),
        bound="host" if host_bound else "device",
        wall_ms=mean_ms("wall_ns"),
        busy_ms=mean_ms("busy_ns"),
        span_ms=_span_ns(parts) / ranks / 1e6,
        idle_ms=mean_ms("idle_ns"),
        starved_ms=mean_ms("starved_ns"),
        comm_ms=mean_ms("comm_ns"),
        comm_overlap_ms=mean_ms("comm_overlap_ns"),
        launch_delay_ms=statistics.median(delays) / 1e6 if delays else None,
        unattributed_calls=float(unattributed["calls"].sum()),
        unattributed_ms=float(unattributed["total_ms"].sum()),
        kernels=_ranked(kernels, ["name"], ["calls", "total_ms"], "total_ms"),
        gaps=_mean([part.idle for part in parts], ranks, SITE, ["idle_ns", "gaps"]),
        launches=_launches(work),
        syncs=_mean([part.syncs for part in parts], ranks, SITE, ["wait_ns", "idle_ns", "calls"]),
        copies=_ranked(
            work.filter(type="copy"), ["name", *SITE], ["calls", "total_ms", "bytes"], "total_ms"
        ),
        collectives=_ranked(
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
    return {
        key: value.to_dicts() if isinstance(value, pl.DataFrame) else value
        for key, value in values.items()
        if key not in ("kernels", "work")
    }


def _span_ns(parts: list[DeviceDetail]) -> int:
    times = defaultdict(list)
    for part in parts:
        for device, extent in part.extents.items():
            times[device].append(extent)
    return sum(max(end for _, end in found) - min(found)[0] for found in times.values())


def _mean(tables: list[pl.DataFrame], ranks: int, keys: list[str], sums: list[str]) -> pl.DataFrame:
    """Sorted by the first of `sums`."""
    summed = _ranked(pl.concat(tables, how="vertical_relaxed"), keys, sums, sums[0])
    return summed.select(
        *keys,
        *(
            (pl.col(column) / ranks / 1e6).alias(column.removesuffix("_ns") + "_ms")
            if column.endswith("_ns")
            else pl.col(column) / ranks
            for column in sums
        ),
    )


def _ranked(rows: pl.DataFrame, keys: list[str], sums: list[str], by: str) -> pl.DataFrame:
    # Rounded to a picosecond, or the order of adding would decide ties and last digits.
    summed = rows.group_by(keys).agg(pl.col(sums).sum().round(9))
    return summed.sort(by, *keys, descending=[True] + [False] * len(keys), nulls_last=True)


def _launches(work: pl.DataFrame) -> pl.DataFrame:
    sums = ["launches", "launch_ms", "total_ms", "delay_ms", "calls"]
    return _ranked(work.filter("attributed"), SITE, sums, "launches").select(
        *SITE,
        "launches",
        "launch_ms",
        device_ms="total_ms",
        delay_ms=pl.col("delay_ms") / pl.col("calls"),
    )
