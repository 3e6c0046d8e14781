"""A run whose unrecorded time is written out, with the budget that a perfect pulse would give."""

import dataclasses

import polars as pl
from scenes import training

from torchblame.analysis.budget.results import BETWEEN, START_UP, Budget
from torchblame.analysis.findings import find_findings
from torchblame.analysis.findings.verdict import verdict

USUAL = {10: 2, 4: 16, 13: 2}  # the lines of `scenes.training_step`
_LONG_MS = 70
_PLACE = ["file", "line", "function"]


def step(extra=None):
    """A usual step, and `extra` milliseconds on these lines of train.py."""
    extra = extra or {}
    return "train", {line: USUAL.get(line, 0) + extra.get(line, 0) for line in USUAL | extra}


def between(lines, stage=None):
    return stage, lines


def whole_run(pieces, start_up_ms=0, **meta):
    """Five recorded steps of 20 ms, and then the pieces."""
    scene, now, number = training(5, **meta), 100, 5
    stretches = [("train", "observed", 0, 4, 5, 0.0, 100.0)]
    samples = [(0, "train", line, 5.0 * ms) for line, ms in USUAL.items()]
    for stage, lines in pieces:
        length = float(sum(lines.values()))
        kind = (
            "between"
            if not stage
            else "long"
            if stage == "train" and length > _LONG_MS
            else "usual"
        )
        samples += [
            (len(stretches), stage or BETWEEN, line, float(ms)) for line, ms in lines.items()
        ]
        stretches.append((stage, kind, number, number, int(bool(stage)), float(now), length))
        if stage:
            scene.step(now, now + length, stage, observed=0, recorded=0)
        now, number = now + length, number + (stage == "train")
    budget = _budget(stretches, samples, number, start_up_ms)
    run = dataclasses.replace(scene.run(), budget=budget)
    run = dataclasses.replace(run, findings=find_findings(run)[0])
    return dataclasses.replace(run, verdict=verdict(run))


def _budget(stretches, samples, steps, start_up_ms):
    columns = ["stage", "kind", "first_step", "last_step", "steps", "start_ms", "total_ms"]
    stretches = pl.DataFrame(stretches, columns, orient="row")
    stretches = stretches.with_columns(rank=0, stretch=pl.int_range(pl.len()))
    samples = pl.DataFrame(samples, ["stretch", "part", "line", "total_ms"], orient="row")
    samples = samples.with_columns(
        rank=0, file=pl.lit("train.py"), function=pl.lit("main"), error_ms=0.0
    )

    def summed(*keys):
        sums = samples.group_by(*keys, *_PLACE).agg(
            pl.sum("total_ms", "error_ms"), pl.first("part").alias("most")
        )
        sums = sums.with_columns(
            source=pl.format("line_{}()", "line"), backward_ms=0.0, rough=False
        )
        sums = sums.sort("total_ms", "line", descending=True)
        return sums.drop("most") if keys else sums.rename({"most": "part"})

    parts = samples.group_by(name="part", maintain_order=True).agg(pl.sum("total_ms"))
    start_up = pl.DataFrame({"name": START_UP, "total_ms": float(start_up_ms)})
    steady_ms = stretches["total_ms"].sum()
    long = stretches.filter(kind="long").with_columns(step="first_step", usual_ms=20.0)
    return Budget(
        total_ms=start_up_ms + steady_ms,
        parts=pl.concat([start_up, parts]),
        lines=summed(),
        part_lines=summed("part"),
        steady_ms=steady_ms,
        steady_steps=steps,
        steady_lines=summed(),
        stretches=stretches,
        stretch_lines=samples.drop("part"),
        long_steps=long.select("rank", "stretch", "stage", "step", "total_ms", "usual_ms"),
        resident=pl.DataFrame(),
    )
