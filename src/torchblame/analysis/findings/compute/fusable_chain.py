"""Elementwise operators in a row, each of which reads and writes a whole large tensor."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.compute.work import IS_PRODUCT, work_ms
from torchblame.analysis.findings.facts import LINE, Facts, Finding, largest
from torchblame.analysis.findings.program import compiles
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.wording import duration, number, package_of
from torchblame.analysis.patterns import PATTERNS
from torchblame.analysis.replay.changes import ON_DEVICE, ON_LOOP, Change

ID = "fusable-chain"

# Every model has some, and compiling has its price.
_LEAST_SHARE = 0.25
# A shorter operator is mostly its call, which is for `many-small-ops` or `launch-bound`.
_SHORTEST_ON_CPU_MS, _SHORTEST_ON_GPU_MS = 0.1, 0.01
_FUSED_PASSES = 2  # a fused kernel takes about as long as so many of the operators


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    chains = run.results[PATTERNS].chains
    if chains.is_empty() or compiles(run):
        return
    forward_ms = pl.col("device_ms" if run.device else "op_ms")
    shortest_ms = _SHORTEST_ON_GPU_MS if run.device else _SHORTEST_ON_CPU_MS
    members = (
        facts.costs.filter(~IS_PRODUCT)
        .join(chains.select("stack", length=pl.col("length") / pl.col("calls")), on="stack")
        .filter(forward_ms.sum().over("stack") >= shortest_ms * pl.col("ops").sum().over("stack"))
        .with_columns(ms=work_ms(facts))
    )
    total_ms = float(members["ms"].sum())
    if not facts.matters(total_ms, _LEAST_SHARE):
        return
    length = float(members["length"].dot(members["ms"]) or 0) / total_ms
    work = pl.col("stack").is_in(members["stack"].unique().to_list()) & ~IS_PRODUCT
    change = Change(work & (ON_LOOP | ON_DEVICE), _FUSED_PASSES / length)
    if not facts.matters(saving_ms := facts.saving(change), _LEAST_SHARE):
        return
    lines = members.group_by(*LINE, "function").agg(pl.sum("ms")).sort(LINE)
    top = largest(lines, "ms")[0]
    yield Finding(
        f"Chains of about {number(round(length))} elementwise operators take {duration(total_ms)} "
        "a step, backward included. Each reads and writes a whole tensor.",
        _fix(facts, top["file"], top["function"]),
        top["file"],
        top["line"],
        facts.module_of(top["file"], top["line"]),
        saving_ms=saving_ms,
        changes=(change,),
    )


def _fix(facts: Facts, file: str | None, function: str | None) -> str:
    if file and function and not package_of(file) and not function.endswith(">"):
        return f"Put `@torch.compile` on `{function}`, which fuses them into one pass."
    return for_framework(
        facts,
        "Fuse them into one pass, with `model = torch.compile(model)`.",
        lightning="Fuse them: give Lightning's `Trainer` `torch.compile(model)` to fit.",
        transformers="Fuse them: pass `torch_compile=True` to `TrainingArguments`.",
    )
