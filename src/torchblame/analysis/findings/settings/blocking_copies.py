"""Copies to the GPU that hold up the host: from pageable memory, or without `non_blocking`."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import LINE, Facts, Finding, Row, largest
from torchblame.analysis.findings.remedies import for_framework, loader_setting
from torchblame.analysis.model.wording import amount, duration, package_of
from torchblame.analysis.replay.changes import ON_DEVICE, ON_LOOP, SYNCS, Change, on_line

ID = "blocking-copies"

_LEAST_SHARE, _LEAST_MS = 0.05, 0.2
_TO_DEVICE, FROM_DEVICE = "HtoD|HostToDevice", "DtoH|DeviceToHost"
_COPYING = ["aten::to", "aten::_to_copy", "aten::copy_"]
_PINNED_TIME = 0.5  # of a pageable copy's, which goes through a staging buffer
_STAGING_LEFT = 0.05  # of the host's time in the call
_SMALL_BYTES = 1024  # such a tensor is a constant, and no batch


def find(facts: Facts) -> Iterator[Finding]:
    device = facts.run.device
    if device is None:
        return
    keys, name = [*LINE, "op"], pl.col("name")
    to_device = name.str.contains(_TO_DEVICE)
    # Where a call also copies back, its wait is for that.
    copies = device.copies.filter(~name.str.contains(FROM_DEVICE).any().over(keys), to_device)
    copies = copies.filter(pl.col("op").is_in(_COPYING)).join(
        device.syncs.group_by(keys).agg(pl.sum("wait_ms")), on=keys, how="left", nulls_equal=True
    )
    lines = copies.group_by(LINE, maintain_order=True).agg(
        pl.sum("calls", "total_ms", "bytes") / facts.run.summary.divisor,
        wait_ms=pl.col("wait_ms").max().fill_null(0) / facts.run.summary.divisor,
        pageable=name.str.contains("Pageable").any(),
        pinned=name.str.contains("Pinned").all(),  # some drivers say neither
    )
    cost = pl.col("wait_ms") + pl.col("total_ms") * pl.col("pageable")
    for row in largest(lines.with_columns(cost=cost), "cost"):
        if not facts.matters(row["cost"], _LEAST_SHARE, _LEAST_MS):
            return
        changes = _changes(row)
        if facts.matters(saving_ms := facts.saving(*changes), _LEAST_SHARE, _LEAST_MS):
            place = row["file"], row["line"]
            module = facts.module_of(*place)
            yield Finding(
                _evidence(row),
                _fix(facts, row),
                *place,
                module,
                saving_ms=saving_ms,
                changes=changes,
            )


def _changes(row: Row) -> tuple[Change, ...]:
    here = on_line(row["file"], row["line"])
    copying = here & pl.col("op").is_in(_COPYING)
    if not row["pageable"]:
        return (Change(copying & SYNCS),)
    on_device = here & ON_DEVICE & pl.col("kernel").str.contains(_TO_DEVICE)
    return (
        Change(copying & SYNCS),
        Change(copying & ON_LOOP, _STAGING_LEFT),
        Change(on_device, _PINNED_TIME),
    )


def _evidence(row: Row) -> str:
    size = f" {amount(row['bytes'])}" if row["bytes"] else ""
    source = " from pageable memory" if row["pageable"] else ""
    wait = f", and the host waits {duration(row['wait_ms'])} for it" if row["wait_ms"] else ""
    return f"Copying{size} to the GPU{source} takes {duration(row['total_ms'])} a step{wait}."


def _fix(facts: Facts, row: Row) -> str:
    if 0 < row["bytes"] <= _SMALL_BYTES * row["calls"] and row["pageable"]:
        return "These tensors are tiny: make them once, on the GPU, and keep them there."
    steps, loaders = [], facts.run.metas[0].loaders
    pins = any(loader.get("pin_memory") for loader in loaders)
    if row["pageable"] or not (row["pinned"] or pins):
        if pins or (facts.run.whole_run and not loaders):
            steps.append("keep the tensor in pinned memory (`.pin_memory()`, once)")
        else:
            steps.append(f"pass {loader_setting(facts, 'pin_memory=True')}")
    if row["wait_ms"]:
        plain = "copy with `.to(device, non_blocking=True)`"
        if package_of(row["file"]) == "accelerate":
            plain = "give `Accelerator` a `DataLoaderConfiguration(non_blocking=True)`"
        in_trainer = 'pass `accelerator_config={"non_blocking": True}` to `TrainingArguments`'
        steps.append(for_framework(facts, plain, transformers=in_trainer))
    sentence = ", and ".join(steps)
    return f"{sentence[0].upper()}{sentence[1:]}."
