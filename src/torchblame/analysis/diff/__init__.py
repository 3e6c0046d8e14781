"""What got slower or faster between two runs."""

import polars as pl

from torchblame.analysis.device.limits import is_device_bound
from torchblame.analysis.diff import tables
from torchblame.analysis.diff.conditions import busy_machine, differences
from torchblame.analysis.diff.gate import judge
from torchblame.analysis.diff.noise import FEWEST_STEPS
from torchblame.analysis.diff.pace import compare_pace
from torchblame.analysis.diff.results import Change, Diff
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import Notice
from torchblame.analysis.model.wording import duration, place
from torchblame.errors import TorchblameError

__all__ = ["Change", "Diff", "compare", "judge"]


def compare(before: Run, after: Run, names: tuple[str, str] = ("before", "after")) -> Diff:
    for name, run in zip(names, (before, after), strict=True):
        if not (run.steps["total_ms"].sum() or run.summary.recorded_ms):
            raise TorchblameError(
                "nothing-to-compare",
                f"{name} has no {run.stage} steps. `torchblame report {name}` says why.",
            )
    step, total, load = compare_pace(before, after)
    warnings = [*differences(before, after), *busy_machine(before, after)]
    if step.significant is None:
        message = (
            f"with fewer than {FEWEST_STEPS} steady steps on a side, a change can't be told from "
            "noise, and --fail-above goes by its size alone. Run more steps."
        )
        warnings.append(Notice("few-steps", message))
    device_bound = is_device_bound(before) or is_device_bound(after)
    on_device = device_bound and bool(before.device and after.device)
    lines = tables.line_changes(before, after, on_device, load)
    phases = tables.phase_changes(before, after, load)
    modules = tables.module_changes(before, after, on_device, load)

    # Against a side that measured none, everything would read as added or removed.
    if not (before.summary.recorded_ms and after.summary.recorded_ms):
        phases = phases.clear()
    if len({run.lines["file"].count() > 0 for run in (before, after)}) > 1:
        lines, modules = lines.clear(), modules.clear()
        message = "only one side has lines, so none are compared. Record steps with stacks in both."
        warnings.append(Notice("lines-missing", message))
    # Without its kernels, a GPU's work shows only on the lines that happen to wait for it.
    may_name_lines = on_device or not device_bound
    step_cause = _cause(step, lines) if may_name_lines else None
    if total.significant is not False:
        lines = tables.with_whole_run(lines, before, after, load)
    return Diff(
        before=names[0],
        after=names[1],
        step=step,
        total=total,
        step_cause=step_cause,
        total_cause=_cause(total, lines) if may_name_lines else None,
        measure="device" if on_device else "host",
        phases=phases,
        lines=lines,
        modules=modules,
        kernels=tables.kernel_changes(before, after),
        memory=tables.memory_changes(before, after),
        warnings=pl.DataFrame(warnings, {"id": pl.String, "message": pl.String}, orient="row"),
    )


def _cause(change: Change, lines: pl.DataFrame) -> str | None:
    causes = lines.drop_nulls("file").filter(pl.col("delta_ms") * change.change > 0)
    if causes.is_empty() or causes["significant"][0] is False:
        return None
    top = causes.row(0, named=True)
    what = f"the {top['status']} line " if top["status"] in ("added", "removed") else ""
    sign = "+" if top["delta_ms"] > 0 else "−"
    return f"{what}{place(top['file'], top['line'])} ({sign}{duration(abs(top['delta_ms']))})"
