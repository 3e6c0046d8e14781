"""What got slower or faster between two runs."""

import dataclasses

import polars as pl

from torchblame.analysis.diff import tables
from torchblame.analysis.diff.conditions import differences, on_equal_terms
from torchblame.analysis.diff.noise import FEWEST_STEPS
from torchblame.analysis.diff.results import Diff, StepChange
from torchblame.analysis.diff.sameness import is_same_work
from torchblame.analysis.diff.step import step_change
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import Notice
from torchblame.analysis.model.wording import duration, place
from torchblame.errors import TorchblameError

__all__ = ["Diff", "StepChange", "compare"]


def compare(before: Run, after: Run, names: tuple[str, str] = ("before", "after")) -> Diff:
    for name, run in zip(names, (before, after), strict=True):
        if not (run.steps["total_ms"].sum() or run.summary.recorded_ms):
            raise TorchblameError(
                "nothing-to-compare",
                f"{name} has no {run.stage} steps. `torchblame report {name}` says why.",
            )
    before, after, contention = on_equal_terms(before, after)
    step = step_change(before, after)
    warnings = list(differences(before, after))
    if (
        step.significant
        and not warnings
        and is_same_work(before, after, step.after_ms - step.before_ms)
    ):
        step = dataclasses.replace(step, significant=False, noise=abs(step.change))
        message = (
            "both runs did the same work with the same code, so the change is put down to the "
            "machine. If an environment setting is what you are comparing, it is real."
        )
        warnings.append(Notice("same-work", message))
    warnings += contention
    if step.significant is None:
        message = (
            f"with fewer than {FEWEST_STEPS} steady steps on a side, a change can't be told from "
            "noise, and --fail-above goes by its size alone. Run more steps."
        )
        warnings.append(Notice("few-steps", message))
    on_device = all(run.device and run.device.bound == "device" for run in (before, after))
    lines = tables.line_changes(before, after, on_device)
    phases = tables.phase_changes(before, after)
    modules = tables.module_changes(before, after, on_device)

    # Against a side that measured none, everything would read as added or removed.
    if not (before.summary.recorded_ms and after.summary.recorded_ms):
        phases = phases.clear()
    if len({run.lines["file"].count() > 0 for run in (before, after)}) > 1:
        lines, modules = lines.clear(), modules.clear()
        message = "only one side has lines, so none are compared. Record steps with stacks in both."
        warnings.append(Notice("lines-missing", message))
    return Diff(
        before=names[0],
        after=names[1],
        verdict=_verdict(step, lines),
        step=step,
        measure="device" if on_device else "host",
        phases=phases,
        lines=lines,
        modules=modules,
        kernels=tables.kernel_changes(before, after),
        memory=tables.memory_changes(before, after),
        warnings=pl.DataFrame(warnings, {"id": pl.String, "message": pl.String}, orient="row"),
    )


def _verdict(step: StepChange, lines: pl.DataFrame) -> str:
    if step.significant is False:
        return f"No clear change: {step.change:+.1%} is within the noise of ±{step.noise:.1%}."
    if not step.change:
        return "The step takes the same time."
    sentence = f"The step takes {abs(step.change):.1%} {'more' if step.change > 0 else 'less'} time"
    causes = lines.drop_nulls("file").filter(pl.col("delta_ms") * step.change > 0)
    if causes.is_empty() or causes["significant"][0] is False:
        return f"{sentence}."
    top = causes.row(0, named=True)
    what = f"the {top['status']} line " if top["status"] in ("added", "removed") else ""
    return (
        f"{sentence}; the largest change is {what}{place(top['file'], top['line'])} "
        f"({'+' if top['delta_ms'] > 0 else '−'}{duration(abs(top['delta_ms']))})."
    )
