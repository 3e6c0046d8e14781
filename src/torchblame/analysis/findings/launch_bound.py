"""The GPU finishes its kernels faster than the host launches them."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.device.limits import idle_per_step_ms
from torchblame.analysis.findings import host_sync, python_hot_line, unfused_optimizer
from torchblame.analysis.findings.facts import Facts, Finding, Row, largest
from torchblame.analysis.model.wording import duration, listed, number, place

ID = "launch-bound"

_LEAST_SHARE = 0.25
_FEWEST_LAUNCHES = 50
_LONGEST_LAUNCH_MS = 0.25  # a longer gap between launches is other work on the host
_OTHER_CAUSES = (host_sync.ID, python_hot_line.ID, unfused_optimizer.ID)


def find(facts: Facts) -> Iterator[Finding]:
    device = facts.run.device
    if device is None:
        return
    launches = facts.per_step(float(device.launches["launches"].sum()))
    in_model = device.gaps.filter(pl.col("phase").is_in(["forward", "backward", "optimizer"]))
    idle_ms = min(facts.per_step(float(in_model["idle_ms"].sum())), launches * _LONGEST_LAUNCH_MS)
    explained = sum(f.saving_ms or 0 for id in _OTHER_CAUSES for f in facts.found[id])
    # What the recorder adds on the host shows as idle time too.
    starved_ms = device.step.starved_ms - (facts.recorded_ms - facts.step_ms)
    starved_ms = min(starved_ms, idle_per_step_ms(facts.run) or 0)
    saving_ms = min(idle_ms, starved_ms - explained, facts.step_ms)
    if launches < _FEWEST_LAUNCHES or not facts.matters(saving_ms, _LEAST_SHARE):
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
        'Use a larger batch, or launch less: `torch.compile(mode="reduce-overhead")` fuses '
        "kernels and replays them as a CUDA graph.",
        file,
        line,
        facts.module_of(file, line),
        saving_ms=saving_ms,
    )


def _most(launches: pl.DataFrame, keys: list[str]) -> list[Row]:
    sums = launches.drop_nulls(keys).group_by(keys, maintain_order=True).agg(pl.sum("launches"))
    return largest(sums, "launches")[:3]
