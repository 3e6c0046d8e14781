"""The sentences that open a report: first what takes most of the run, then what fills a step."""

import polars as pl

from torchblame.analysis.budget.results import START_UP
from torchblame.analysis.device.limits import device_verdict, is_device_bound
from torchblame.analysis.findings.whole_run import (
    on_the_busiest_rank,
    outside_steps,
    steady_time,
    stretch_lines,
)
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import duration, place
from torchblame.analysis.stalls.wording import headline
from torchblame.analysis.waits.verdict import straggler_verdict, wait_verdict, working_lines

_PHASES = {
    "data": "Waiting for data",
    "forward": "Forward",
    "backward": "Backward",
    "optimizer": "The optimizer",
    "other": "Work outside data, model and optimizer",
}
_LEAST_SHARE_ELSEWHERE = 0.2  # of the time after warm-up, to be in the verdict at all
_LEAST_MS_ELSEWHERE = 250.0  # a dozen samples or more
_LONG_START_UP = 1 / 3  # of the run


def verdict(run: Run) -> str:
    if run.stall:
        return headline(run.stall)
    parts = [(_share_of_usual_steps(run), _step(run)), _elsewhere(run)]
    ranked = sorted(filter(None, parts), key=lambda part: -part[0])
    return " ".join(filter(None, [*(sentence for _, sentence in ranked), _start_up(run)]))


def _is_unusual(run: Run) -> pl.Expr:
    # Where a GPU limits the step, one that is long on the host has only waited for earlier ones.
    return outside_steps(run) | ((pl.col("kind") == "long") & (not is_device_bound(run)))


def _share_of_usual_steps(run: Run) -> float:
    if run.budget is None:
        return 1.0
    ms = pl.col("total_ms")
    share = run.budget.stretches.select((ms.filter(~_is_unusual(run)).sum() / ms.sum()).fill_nan(1))
    return float(share.item())


def _elsewhere(run: Run) -> tuple[float, str] | None:
    """The time that no usual step shows, with its share of all time after warm-up."""
    share, (steady_ms, _) = 1 - _share_of_usual_steps(run), steady_time(run)
    if not run.budget or share < _LEAST_SHARE_ELSEWHERE or share * steady_ms < _LEAST_MS_ELSEWHERE:
        return None
    stretches = run.budget.stretches.filter(_is_unusual(run))
    stage = (
        stretches.group_by("stage").agg(pl.sum("total_ms")).sort("total_ms", "stage")["stage"][-1]
    )
    subject = "Unusually long steps take"
    if stage != run.stage:
        subject = f"Work outside the {run.stage} steps takes"
    sentence = f"{subject} {share:.0%} of the time after warm-up"
    lines = on_the_busiest_rank(stretch_lines(run, _is_unusual(run)))
    if lines.is_empty():
        return share, f"{sentence}."
    _, file, line, ms = lines.row(0)
    return share, f"{sentence}, led by {place(file, line)} ({min(ms / steady_ms, share):.0%})."


def _start_up(run: Run) -> str | None:
    """It comes last however long it is: a trial's start-up is nothing in the real run."""
    if run.budget is None or not run.budget.steady_steps:
        return None
    ms = float(run.budget.parts.filter(name=START_UP)["total_ms"].sum())
    if ms < _LONG_START_UP * run.budget.total_ms:
        return None
    return f"Start-up, paid once, took {duration(ms)}: {ms / run.budget.total_ms:.0%} of this run."


def _step(run: Run) -> str:
    if on_device := device_verdict(run):
        return " ".join(filter(None, [straggler_verdict(run), on_device]))
    if waiting := wait_verdict(run):
        return waiting
    whole = run.summary.recorded_ms
    if not whole:
        return "No step was recorded."
    phase = run.phases.sort("total_ms", descending=True, maintain_order=True).row(0, named=True)
    span = "the step" if run.summary.recorded else "the trace"
    sentence = f"{_PHASES[phase['name']]} takes {phase['total_ms'] / whole:.0%} of {span}"
    in_workers = run.lines.filter("loop", process="worker").drop_nulls("file")
    if phase["name"] == "data" and in_workers.height:
        slowest = place(*in_workers["file", "line"].row(0))
        return f"{sentence}; the workers' costliest line is {slowest}."
    lines = working_lines(run)
    if lines.is_empty():
        return f"{sentence}."
    share = lines["total_ms"][0] / whole
    return (
        f"{sentence}; the costliest line is {place(*lines['file', 'line'].row(0))} ({share:.0%})."
    )
