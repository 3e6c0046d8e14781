"""The host waits for the GPU, whose queue then runs dry."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.device.limits import idle_per_step_ms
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
# Where a library reads the value, the program has no line to change.
_LIBRARY_FIXES = {
    "GradScaler": (
        "`GradScaler.step` reads back whether a gradient overflowed. Pass `fused=True` to the "
        "optimizer, which checks that on the GPU, or train in bfloat16 with no scaler."
    ),
    "Trainer": (
        "The Trainer checks each loss for NaN: pass `logging_nan_inf_filter=False` to "
        "`TrainingArguments`."
    ),
}


def find(facts: Facts) -> Iterator[Finding]:
    device = facts.run.device
    if device is None or device.syncs.is_empty():
        return
    sums = pl.sum("wait_ms", "idle_ms", "calls") / facts.run.summary.divisor
    syncs = device.syncs.group_by("file", "line", "op", "within", maintain_order=True).agg(sums)
    # Without the wait the host would be that far ahead, and the drained device would not idle.
    syncs = syncs.with_columns(saving_ms=pl.min_horizontal("wait_ms", "idle_ms"))
    left_ms = idle_per_step_ms(facts.run) or 0
    for row in largest(syncs, "saving_ms"):
        saving_ms = min(row["saving_ms"], left_ms)
        if not facts.matters(saving_ms, _LEAST_SHARE, _LEAST_MS):
            return
        left_ms -= saving_ms
        call = f"`{row['op']}`" if row["op"] else "A synchronisation"
        yield Finding(
            f"{call} stops the host for {duration(row['wait_ms'])} a step, in "
            f"{number(row['calls'])} waits for the GPU, which then idles for "
            f"{duration(row['idle_ms'])}.",
            _LIBRARY_FIXES.get(row["within"]) or _FIXES.get(row["op"] or "", _READS),
            row["file"],
            row["line"],
            facts.module_of(row["file"], row["line"]),
            saving_ms=saving_ms,
        )
