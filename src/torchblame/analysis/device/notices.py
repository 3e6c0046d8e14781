"""Warnings about device activity that is missing or doubtful."""

import polars as pl

from torchblame.analysis.device.join import device_windows, is_counted, name_matches
from torchblame.analysis.model.stages import Linked, Notice


def not_captured(linked: Linked) -> list[Notice]:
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
        is_counted(linked.once(device_windows), launches["start_ns"]),
    )
    return int((~launches["correlation"].is_in(kernels["correlation"].implode())).sum())


def doubts(linked: Linked, kernels: pl.DataFrame, scale: float) -> list[Notice]:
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
