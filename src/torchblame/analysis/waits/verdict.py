"""What the verdict says of a step that is mostly waiting."""

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import place
from torchblame.analysis.waits.threads import longest_thread_wait

_LEAST_SHARE = 0.25  # of the step
_LEAST_WORK = 0.2  # of a line's time
_LINE = ["file", "line"]


def wait_verdict(run: Run) -> str | None:
    """It names what is waited for."""
    return straggler_verdict(run) or _thread(run) or _ranks(run)


def working_lines(run: Run) -> pl.DataFrame:
    """The loop's `Run.lines`, costliest first once their waits for other ranks are taken out."""
    lines = run.lines.filter("loop", process="main").drop_nulls("file")
    waits = run.rank_comparison.wait_lines
    if waits.is_empty():
        return lines
    waits = waits.cast({"line": lines["line"].dtype})
    lines = lines.join(waits, on=["file", "line"], how="left", maintain_order="left")
    work_ms = pl.col("total_ms") - pl.col("wait_ms").fill_null(0) * run.summary.divisor
    return lines.with_columns(work_ms).sort("total_ms", descending=True, maintain_order=True)


def waiting_lines(run: Run) -> set[tuple[str, int]]:
    """The loop's lines that do next to nothing but wait for other ranks."""
    if run.rank_comparison.wait_lines.is_empty():
        return set()
    whole = run.lines.filter("loop", process="main").group_by(_LINE).agg(whole=pl.sum("total_ms"))
    lines = working_lines(run).join(whole, on=_LINE)
    return set(lines.filter(pl.col("total_ms") < _LEAST_WORK * pl.col("whole"))[_LINE].rows())


def straggler_verdict(run: Run) -> str | None:
    slow = run.rank_comparison.straggler
    if slow is None or not (share := _notable_share(run, slow.loss_ms)):
        return None
    where = f"; it loses the time at {place(slow.file, slow.line)}" if slow.file else ""
    return f"Waiting for rank {slow.rank} takes {share:.0%} of the others' step{where}."


def _notable_share(run: Run, ms_a_step: float) -> float | None:
    step_ms = run.summary.recorded_ms / run.summary.divisor
    return min(ms_a_step / step_ms, 1) if step_ms and ms_a_step >= _LEAST_SHARE * step_ms else None


def _ranks(run: Run) -> str | None:
    """Ranks that wait for each other in turn, as a pipeline's stages do."""
    share = _notable_share(run, float(run.rank_comparison.wait_lines["wait_ms"].sum()))
    if not share or (lines := working_lines(run)).is_empty():
        return None
    return (
        f"The ranks wait for each other for {share:.0%} of the step; the costliest line of their "
        f"work is {place(*lines['file', 'line'].row(0))}."
    )


def _thread(run: Run) -> str | None:
    wait = longest_thread_wait(run)
    if not (wait and (work := wait.work)):
        return None
    if not (share := _notable_share(run, wait.ms / run.summary.divisor)):
        return None
    return (
        f"Waiting for thread {work.thread} takes {share:.0%} of the step; the costliest line there "
        f"is {place(work.file, work.line)}."
    )
