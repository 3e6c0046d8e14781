"""One rank makes the others wait."""

from collections.abc import Iterator

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.model.wording import duration
from torchblame.analysis.ranks import Straggler
from torchblame.analysis.replay.changes import COMM, IN_WORKERS, SYNCS, Change, on_line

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
    changes = _catching_up(slow)
    yield Finding(
        evidence,
        _FIXES.get(slow.phase or "", _LINE_FIX if slow.file else _NO_LINE_FIX),
        slow.file,
        slow.line,
        facts.module_of(slow.file, slow.line),
        slow.rank,
        saving_ms=facts.saving(*changes) or None,
        changes=changes,
    )


def _catching_up(slow: Straggler) -> tuple[Change, ...]:
    work, less_ms = ~COMM & ~SYNCS & ~IN_WORKERS, slow.loss_ms
    if slow.line_ms is not None:
        work, less_ms = work & on_line(slow.file, slow.line), slow.line_ms
    own = Change(work, less_ms=less_ms, rank=slow.rank)
    return (own, Change(IN_WORKERS, rank=slow.rank)) if slow.phase == "data" else (own,)
