"""The sentences that open a report: first what takes most of the run, then what fills a step."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from torchblame.analysis.breakdowns.lines import DEVICE_MS, ranks_by_device
from torchblame.analysis.budget.results import START_UP
from torchblame.analysis.device.limits import device_verdict
from torchblame.analysis.findings import recompiles, slowing_down, step_spikes
from torchblame.analysis.findings.settings import worker_restarts
from torchblame.analysis.findings.whole_run import (
    on_the_busiest_rank,
    outside_steps,
    steady_time,
    stretch_lines,
)
from torchblame.analysis.link.steps import first_stage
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
_MOSTLY = 0.5
_LEAST_LEAD = 0.25  # of the time outside the steps
_LOSSES = {
    step_spikes.ID: "Unusually long steps lose",
    slowing_down.ID: "Steps that grow ever longer lose",
    recompiles.ID: "Recompiling takes",
    worker_restarts.ID: "Restarting the DataLoader's workers takes",
}


class _Part(NamedTuple):
    """Time that a usual step doesn't show."""

    subject: str
    share: float  # of all time after warm-up
    leader: str | None = None

    def sentence(self) -> str:
        led = f", led by {self.leader}" if self.leader else ""
        return f"{self.subject} {self.share:.0%} of the time after warm-up{led}."


def verdict(run: Run) -> str:
    if run.stall:
        return headline(run.stall)
    elsewhere = [_outside_steps(run), *_losses(run)] if run.budget else []
    in_usual_steps = 1 - sum(part.share for part in elsewhere)
    least = max(_LEAST_SHARE_ELSEWHERE, _LEAST_MS_ELSEWHERE / max(steady_time(run)[0], 1))
    sentences = [(part.share, part.sentence()) for part in elsewhere if part.share >= least]
    ranked = sorted([(in_usual_steps, _step(run)), *sentences], key=lambda part: -part[0])
    return " ".join(filter(None, [*(sentence for _, sentence in ranked), _start_up(run)]))


def _outside_steps(run: Run) -> _Part:
    subject, (steady_ms, _) = f"Work outside the {run.stage} steps takes", steady_time(run)
    # Seen from validation, training lies outside the steps, and is no news.
    if run.budget is None or not run.budget.steady_ms or run.stage != first_stage(run.stages):
        return _Part(subject, 0)
    stretches = run.budget.stretches
    stages = (
        stretches.filter(outside_steps(run))
        .group_by("stage")
        .agg(share=pl.sum("total_ms") / stretches["total_ms"].sum())
    )
    share = float(stages["share"].sum())
    lines = on_the_busiest_rank(stretch_lines(run, outside_steps(run))).head(1)
    leaders = [
        (place(file, line), min(ms / steady_ms, share)) for _, file, line, ms in lines.rows()
    ]
    # An evaluation is spread over all of the model's lines.
    for stage, part in stages.drop_nulls().sort("share", "stage").tail(1).rows():
        leaders.append((f"the {stage} steps", part))
    leaders.sort(key=lambda leader: leader[1] < _LEAST_LEAD * share)
    return _Part(subject, share, "{} ({:.0%})".format(*leaders[0]) if leaders else None)


def _losses(run: Run) -> Iterator[_Part]:
    """They are the findings', which count only a step's excess, and tell a cause from chance."""
    for id, subject in _LOSSES.items():
        if (found := run.findings.filter(id=id).drop_nulls("run_share")).height:
            file, line = found["file", "line"].row(0)
            share = min(float(found["run_share"].sum()), 1)
            yield _Part(subject, share, file and place(file, line))


def _start_up(run: Run) -> str | None:
    """It comes last however long it is: a trial's start-up is nothing in the real run."""
    if run.budget is None or not run.budget.steady_steps:
        return None
    ms = float(run.budget.parts.filter(name=START_UP)["total_ms"].sum())
    if ms < _LONG_START_UP * run.budget.total_ms:
        return None
    return f"Start-up, paid once, took {duration(ms)}: {ms / run.budget.total_ms:.0%} of this run."


def _device_line(run: Run) -> str | None:
    lines = run.lines.select("file", "line", ms=DEVICE_MS)
    if not ranks_by_device(run) or not (whole := float(lines["ms"].sum())):
        return None
    named = lines.drop_nulls("file").group_by("file", "line").agg(pl.sum("ms"))
    for file, line, ms in named.sort(-pl.col("ms"), "file", "line").head(1).rows():
        if ms:
            return f"Its costliest line is {place(file, line)} ({ms / whole:.0%})."
    return None


def _step(run: Run) -> str:
    if on_device := device_verdict(run):
        return " ".join(filter(None, [straggler_verdict(run), on_device, _device_line(run)]))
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
    # Backward with no recorded forward stays on the line that calls it, which is not at fault.
    linked = run.summary.backward_linked
    if phase["name"] == "backward" and linked is not None and linked < _MOSTLY:
        return f"{sentence}, mostly through graphs from before the recorded steps."
    lines = working_lines(run)
    if lines.is_empty():
        return f"{sentence}."
    share = lines["total_ms"][0] / whole
    return (
        f"{sentence}; the costliest line is {place(*lines['file', 'line'].row(0))} ({share:.0%})."
    )
