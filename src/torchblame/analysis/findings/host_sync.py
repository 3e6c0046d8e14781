"""The host waits for the GPU, whose queue then runs dry."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import Facts, Finding, Row, largest
from torchblame.analysis.findings.settings.blocking_copies import FROM_DEVICE
from torchblame.analysis.model.wording import duration, listed, number, place
from torchblame.analysis.replay.changes import SYNCS, Change, on_line

ID = "host-sync"

_LEAST_SHARE, _LEAST_MS = 0.05, 0.2
_MOST_TRIED = 8  # places, since each takes a replay or two
_MOST_OF_THE_GAIN = 0.8
_READS = "Keep the value on the GPU, and read it (`.item()`, printing) only every 100th step, say."
_COPIES = "Keep the tensor on the GPU, and copy it back (`.cpu()`) less often."
_COPIES_IN = "Copy it from pinned memory, with `.to(device, non_blocking=True)`."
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
    rows = largest(syncs, pl.col("wait_ms") + pl.col("idle_ms"))[:_MOST_TRIED]
    whole_ms = _saving(facts, rows)
    if not facts.matters(whole_ms, _LEAST_SHARE, _LEAST_MS):
        return
    alone = sorted(((_saving(facts, [row]), row) for row in rows), key=lambda pair: -pair[0])
    if sum(saving_ms for saving_ms, _ in alone) >= _MOST_OF_THE_GAIN * whole_ms:
        worth_it = [(ms, row) for ms, row in alone if facts.matters(ms, _LEAST_SHARE, _LEAST_MS)]
        yield from (_finding(facts, [row], saving_ms) for saving_ms, row in worth_it)
        return
    # With one wait gone, the next drains the queue just the same, so they are one finding.
    for row in rows[::-1]:
        others = [other for other in rows if other is not row]
        if _saving(facts, others) >= _MOST_OF_THE_GAIN * whole_ms:
            rows = others
    yield _finding(facts, rows, _saving(facts, rows))


def _removal(row: Row) -> Change:
    return Change(SYNCS & on_line(row["file"], row["line"]) & pl.col("op").eq_missing(row["op"]))


def _saving(facts: Facts, rows: list[Row]) -> float:
    return facts.saving(*map(_removal, rows))


def _finding(facts: Facts, rows: list[Row], saving_ms: float) -> Finding:
    row, *others = rows
    calls = number(row["calls"])
    evidence = (
        f"{_call(row)} stops the host for {duration(row['wait_ms'])} a step, in "
        f"{calls} wait{'s' * (calls != '1')} for the GPU, which then idles for "
        f"{duration(sum(one['idle_ms'] for one in rows))}."
    )
    if others:
        names = [place(r["file"], r["line"]) if r["file"] else _call(r).lower() for r in others]
        evidence += f" To gain that, remove the waits of {listed(list(dict.fromkeys(names)))} too."
    return Finding(
        evidence,
        _fix(facts, row),
        row["file"],
        row["line"],
        facts.module_of(row["file"], row["line"]),
        saving_ms=saving_ms,
        changes=tuple(map(_removal, rows)),
    )


def _fix(facts: Facts, row: Row) -> str:
    fix = _LIBRARY_FIXES.get(row["within"]) or _FIXES.get(row["op"] or "", _READS)
    if fix is _COPIES and facts.run.device:
        names = facts.run.device.copies.filter(on_line(row["file"], row["line"]))["name"]
        return fix if names.str.contains(FROM_DEVICE).any() else _COPIES_IN
    return fix


def _call(row: Row) -> str:
    return f"`{row['op']}`" if row["op"] else "A synchronisation"
