"""What limits the step of a run on a device, from its kernels or, without them, from its pace."""

from collections.abc import Iterable

import polars as pl

from torchblame.analysis.device.merge import Device
from torchblame.analysis.device.waits import HOST_BOUND_SHARE
from torchblame.analysis.model.run import Run
from torchblame.store.meta import ProcessMeta

_DEVICE_TIMES = ("device_ms", "device_backward_ms")


def on_device(meta: ProcessMeta) -> bool:
    """Whether the program gave work to a device, measured or not."""
    return bool(_device_kinds([meta]))


def is_device_bound(run: Run) -> bool:
    if run.device:
        return bool(run.device.bound == "device")
    return (_behind_share(run) or 0) >= 1 - HOST_BOUND_SHARE


def idle_per_step_ms(run: Run) -> float | None:
    """The most that a faster host can gain in a step; None on a CPU, or where that is unknown."""
    step_ms = run.summary.median_ms
    if run.device:
        step = run.device.step
        # A few slow steps can hold most of the idle time, and the usual step is what is reported.
        usual_ms = max(step_ms - step.busy_ms, 0) if step_ms else step.starved_ms
        return float(min(step.starved_ms, usual_ms))
    share = _behind_share(run)
    return None if share is None or step_ms is None else step_ms * (1 - share)


def device_verdict(run: Run) -> str | None:
    """None for a run on the CPU. With a device, the host's costliest line may only be waiting."""
    if run.device:
        return str(run.device.verdict)
    if not (kinds := _device_kinds(run.metas)):
        return None
    if is_device_bound(run):
        return (
            f"The GPU limits the step: it is still behind the host {_behind_share(run):.0%} of the "
            "time. Its kernels were not captured, so no line can be named."
        )
    name = "GPU" if "cuda" in kinds else f"{min(kinds).upper()} device"
    return (
        f"It is not known what limits the step: the {name}'s kernels were not captured. "
        "The times here are the host's, and may be time spent waiting for it."
    )


def by_limit(rows: pl.DataFrame, device: Device | None) -> pl.DataFrame:
    """Rows in order of host time, put in order of device time if the device limits the step."""
    times = [column for column in _DEVICE_TIMES if column in rows.columns]
    if device is None or device.bound == "host" or not times:
        return rows
    cost = pl.sum_horizontal(times).round(6)
    if "file" in rows.columns:  # work that was queued before a trace began is nobody's line
        cost = cost * (pl.col("file").is_not_null() | pl.col("file").is_null().all())
    return rows.sort(cost, descending=True, maintain_order=True)


def _device_kinds(metas: Iterable[ProcessMeta]) -> set[str]:
    names = {
        str(name)
        for meta in metas
        for name in (*meta.devices, *(facts.get("device") or "cpu" for facts in meta.optimizers))
    }
    return {name.partition(":")[0] for name in names} - {"cpu", "meta"}


def _behind_share(run: Run) -> float | None:
    """The share of the steady steps' time in which a device is known to have had work."""
    steps = run.steps.filter(~pl.col("warmup")).drop_nulls("behind_ms")
    host_ms, paced_ms = float(steps["host_ms"].sum()), float(steps["total_ms"].sum())
    if not host_ms or not paced_ms:
        return None
    # What the device still has to do when the last step ends counts too.
    return min((float(steps["behind_ms"].sum()) + max(paced_ms - host_ms, 0)) / paced_ms, 1.0)
