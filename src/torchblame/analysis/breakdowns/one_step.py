"""`report --step N`."""

import dataclasses
from dataclasses import dataclass

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import duration, listed, place
from torchblame.analysis.time.lines import source_of
from torchblame.analysis.time.sums import PLACE, by_cost
from torchblame.errors import TorchblameError


@dataclass(frozen=True)
class OneStep:
    step: int
    total_ms: float  # the mean over ranks
    # Where it wasn't recorded, what the pulse saw: the place, source, total_ms. Otherwise None,
    # since the run's own tables are then of this step.
    sampled_lines: pl.DataFrame | None


def one_step(run: Run, number: int) -> tuple[Run, OneStep]:
    """`run` was read with `Options.step`. It comes back less what speaks of the whole run."""
    rows = run.steps.filter(step=number)
    if rows.is_empty():
        steps = run.steps["step"]
        has = f"has steps {steps.min()!s} to {steps.max()!s}" if len(steps) else "has no steps"
        raise TorchblameError(
            "no-such-step", f"there is no {run.stage} step {number}; the run {has}. Choose one."
        )
    total_ms = float(rows["total_ms"].sum()) / rows.height
    sampled = None if rows["recorded"].any() else _sampled_lines(run, number)
    lines = run.lines.filter("loop", process="main") if sampled is None else sampled
    sentence = f"Step {number} took {duration(total_ms)}"
    if (usual_ms := run.summary.median_ms) and run.summary.seen > 1:
        sentence += f", against a usual {duration(usual_ms)}"
    for file, line in lines.drop_nulls("file").select("file", "line").head(1).iter_rows():
        sentence += f"; its costliest line is {place(file, line)}"
    alone = dataclasses.replace(
        run,
        verdict=f"{sentence}.",
        findings=run.findings.clear(),
        budget=None,
        saving_together_ms=None,
        roofline=run.roofline and run.roofline.of_one_step(total_ms),
    )
    return alone, OneStep(number, total_ms, sampled)


def _sampled_lines(run: Run, number: int) -> pl.DataFrame:
    known = set(run.steps.filter("observed")["step"])
    if run.budget:
        long = run.budget.long_steps.filter(stage=run.stage)
        known |= set(long["step"])
        long = long.filter(step=number).select("rank", "stretch")
        if long.height:
            lines = run.budget.stretch_lines.join(long, on=["rank", "stretch"]).group_by(PLACE)
            sums = by_cost(lines.agg(pl.sum("total_ms") / long.height), "total_ms", PLACE)
            return sums.select(*PLACE, source_of(sums, run.sources), "total_ms")
    nearest = sorted(sorted(known, key=lambda step: abs(step - number))[:4])
    raise TorchblameError(
        "no-such-step",
        f"step {number} was not recorded, and was no longer than its neighbours, so only its time "
        "is known. "
        + (f"The nearest with lines are {listed(nearest)}." if nearest else "Record more steps."),
    )
