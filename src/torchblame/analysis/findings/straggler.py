"""One rank makes the others wait."""

from collections.abc import Iterator

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.model.wording import duration

ID = "straggler"

_FIXES = {"data": "Give the ranks equally costly samples, and check this rank's disk and workers."}
_LINE_FIX = "Share this work equally among the ranks, or move it out of the step."
_NO_LINE_FIX = (
    "Check this rank's host and GPU for throttling or other jobs, and its batches' sizes."
)


def find(facts: Facts) -> Iterator[Finding]:
    slow = facts.run.rank_comparison.straggler
    if slow is None:
        return
    evidence = (
        f"The other ranks wait {duration(slow.loss_ms)} a step for rank {slow.rank}, which was "
        f"late in {slow.late_steps} of {slow.steps} recorded steps."
    )
    if slow.line_ms is not None:
        evidence += f" This line takes {duration(slow.line_ms)} longer there."
    yield Finding(
        evidence,
        _FIXES.get(slow.phase or "", _LINE_FIX if slow.file else _NO_LINE_FIX),
        slow.file,
        slow.line,
        facts.module_of(slow.file, slow.line),
        slow.rank,
        saving_ms=slow.loss_ms,
    )
