"""The page's table of a stalled job, as `Stalled` in web/src/payload.ts."""

from collections.abc import Iterator

from torchblame.analysis.findings.whole_run import source_line
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import place
from torchblame.analysis.stalls.wording import doing, name
from torchblame.report.html.figures import LONGEST_NAME, Row
from torchblame.report.html.lines import LineIndex

_MOST_ROWS, _MOST_FRAMES = 500, 40


def stall_lines(run: Run) -> Iterator[tuple[str, int]]:
    """The lines that the table points at."""
    for member in run.stall.members if run.stall else []:
        if member.place:
            yield member.place[:2]


def stall_rows(run: Run, index: LineIndex) -> list[Row]:
    """Those that hold the job up come first."""
    members = sorted(run.stall.members if run.stall else [], key=lambda member: not member.awaited)
    return [
        {
            "name": name(member),
            "awaited": member.awaited,
            "step": member.step,
            "at": member.place and place(*member.place[:2]),
            "line": member.place and index.id(*member.place[:2]),
            "source": member.place and source_line(run, *member.place[:2])[:LONGEST_NAME],
            "doing": doing(member),
            "stack": [f"{f.file}:{f.line} in {f.function}" for f in member.stack[-_MOST_FRAMES:]],
        }
        for member in members[:_MOST_ROWS]
    ]
