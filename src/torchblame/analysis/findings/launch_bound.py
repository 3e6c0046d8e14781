"""The GPU finishes its kernels faster than the host launches them."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings import host_sync, python_hot_line, unfused_optimizer
from torchblame.analysis.findings.facts import Facts, Finding, Row, largest
from torchblame.analysis.findings.program import compiles, replays_graphs
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.wording import duration, listed, number, place
from torchblame.analysis.replay.changes import ON_LOOP, Change, in_phases, on_lines

ID = "launch-bound"

_LEAST_SHARE = 0.25
_FEWEST_LAUNCHES = 50
_LONGEST_LAUNCH_MS = 0.25  # a longer gap between launches is other work on the host
_IN_MODEL = ("forward", "backward", "optimizer")
_OTHER_CAUSES = (host_sync.ID, python_hot_line.ID, unfused_optimizer.ID)


def find(facts: Facts) -> Iterator[Finding]:
    device = facts.run.device
    if device is None:
        return
    launches = facts.per_step(float(device.launches["launches"].sum()))
    in_model = device.gaps.filter(pl.col("phase").is_in(_IN_MODEL))
    idle_ms = min(facts.per_step(float(in_model["idle_ms"].sum())), launches * _LONGEST_LAUNCH_MS)
    if launches < _FEWEST_LAUNCHES or not facts.matters(idle_ms, _LEAST_SHARE):
        return
    launching = (
        ON_LOOP & in_phases(*_IN_MODEL) & ~on_lines(facts.lines_named_by(python_hot_line.ID))
    )
    change = Change(launching, less_ms=idle_ms)
    others = facts.changes_of(*_OTHER_CAUSES)
    saving_ms = facts.saving(change)
    beyond_ms = facts.saving(change, *others) - facts.saving(*others) if others else saving_ms
    if not facts.matters(min(saving_ms, beyond_ms), _LEAST_SHARE):
        return

    lines = _most(device.launches, ["file", "line"])
    names = [place(row["file"], row["line"]) for row in lines] or [
        f"`{row['op']}`" for row in _most(device.launches, ["op"])
    ]
    kernel_ms = facts.per_step(float(device.launches["device_ms"].sum())) / launches
    evidence = (
        f"The GPU idles {duration(idle_ms)} a step between {number(launches)} launches of "
        f"{duration(kernel_ms)} each."
    )
    file, line = (lines[0]["file"], lines[0]["line"]) if lines else (None, None)
    yield Finding(
        evidence + (f" Most come from {listed(names)}." if names else ""),
        _fix(facts),
        file,
        line,
        facts.module_of(file, line),
        saving_ms=saving_ms,
        changes=(change,),
    )


def _fix(facts: Facts) -> str:
    if replays_graphs(facts.run):
        return "Use a larger batch, or bring these lines into the CUDA graph."
    mode = for_framework(
        facts,
        '`torch.compile(mode="reduce-overhead")`',
        transformers='`TrainingArguments(torch_compile_mode="reduce-overhead")`',
    )
    does = "replays its kernels" if compiles(facts.run) else "fuses kernels and replays them"
    return f"Use a larger batch, or launch less: {mode} {does} as a CUDA graph."


def _most(launches: pl.DataFrame, keys: list[str]) -> list[Row]:
    sums = launches.drop_nulls(keys).group_by(keys, maintain_order=True).agg(pl.sum("launches"))
    return largest(sums, "launches")[:3]
