"""The host waits for the GPU, whose queue then runs dry."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import Facts, Finding, largest
from torchblame.analysis.model.wording import duration, number

ID = "host-sync"

_LEAST_SHARE, _LEAST_MS = 0.05, 0.2
_READS = "Keep the value on the GPU, and read it (`.item()`, printing) only every 100th step, say."
_COPIES = (
    "Copy to the GPU from pinned memory with `non_blocking=True`; copy back (`.cpu()`) less often."
)
_MASKS = "The result's size depends on the data: use `torch.where` or a mask of fixed size."
_FIXES = {
    **dict.fromkeys(["aten::to", "aten::copy_", "aten::_to_copy"], _COPIES),
    **dict.fromkeys(["aten::index", "aten::nonzero", "aten::masked_select"], _MASKS),
    "": "Remove the synchronisation; to time the GPU, use events.",
}


def find(facts: Facts) -> Iterator[Finding]:
    device = facts.run.device
    if device is None or device.syncs.is_empty():
        return
    sums = pl.sum("wait_ms", "idle_ms", "calls") / facts.run.summary.divisor
    syncs = device.syncs.group_by("file", "line", "op", maintain_order=True).agg(sums)
    # Without the wait, the host would be that far ahead, which hides the gaps that follow. Those
    # right after the wait are its own; the other gaps are shared among the waits.
    other_gaps = facts.per_step(device.starved_ms) - pl.sum("idle_ms")
    hidden = pl.col("idle_ms") + other_gaps.clip(0) * pl.col("wait_ms") / pl.sum("wait_ms")
    syncs = syncs.filter(pl.col("wait_ms") > 0).with_columns(
        saving_ms=pl.min_horizontal("wait_ms", hidden)
    )
    for row in largest(syncs, "saving_ms"):
        if not facts.matters(row["saving_ms"], _LEAST_SHARE, _LEAST_MS):
            return
        call = f"`{row['op']}`" if row["op"] else "A synchronisation"
        yield Finding(
            f"{call} stops the host for {duration(row['wait_ms'])} a step, in "
            f"{number(row['calls'])} waits for the GPU, which then has nothing queued.",
            _FIXES.get(row["op"] or "", _READS),
            row["file"],
            row["line"],
            facts.module_of(row["file"], row["line"]),
            saving_ms=row["saving_ms"],
        )
