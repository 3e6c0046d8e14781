"""A step on the GPU: where its time goes, its kernels, and who waits for whom."""

import polars as pl

from torchblame.analysis.device.merge import SITE, Device, ranked
from torchblame.analysis.model.run import Run

_KERNELS = {"name": pl.String, "calls": pl.Float64, "ms": pl.Float64}


def device_parts(device: Device) -> dict[str, float]:
    """Milliseconds that add up to the step."""
    step = device.step
    return {
        "compute and copies": step.busy_ms - step.exposed_comm_ms,
        "communication alone": step.exposed_comm_ms,
        "idle, nothing queued": step.starved_ms,
        "idle, work queued": step.idle_ms - step.starved_ms,
    }


def kernels_per_step(run: Run) -> pl.DataFrame:
    """name, calls, ms. Costliest first."""
    if run.device is None:
        return pl.DataFrame(schema=_KERNELS)
    sums = work_by(run.device, ["compute", "communication"], ["name"], ["total_ms", "calls"])
    steps = run.summary.divisor
    return sums.select("name", pl.col("calls") / steps, ms=pl.col("total_ms") / steps)


def device_sites(run: Run, device: Device) -> dict[str, pl.DataFrame]:
    """Each has the `SITE` columns, `ms` and `calls`, per step and costliest first."""
    sums = ["total_ms", "calls"]
    collectives = work_by(device, ["communication"], SITE, ["exposed_ms", *sums])
    tables = {
        "gaps": device.gaps.select(*SITE, ms="idle_ms", calls="gaps"),
        "syncs": device.syncs.select(*SITE, "calls", "idle_ms", ms="wait_ms"),
        "collectives": collectives.rename({"total_ms": "ms"}),
        "copies": work_by(device, ["copy"], ["name", *SITE], [*sums, "bytes"]).rename(
            {"total_ms": "ms"}
        ),
    }
    figures = pl.exclude("name", *SITE) / run.summary.divisor
    return {name: table.with_columns(figures) for name, table in tables.items()}


def work_by(device: Device, types: list[str], keys: list[str], sums: list[str]) -> pl.DataFrame:
    # What was queued before a trace began would swell every figure per step.
    return ranked(device.work.filter("in_step", pl.col("type").is_in(types)), keys, sums, sums[0])
