"""The lines of a step that only the pulse saw."""

from rich.text import Text

from torchblame.analysis.breakdowns.one_step import OneStep
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import Column, figure, grid, heading, place, plain, share


def section(step: OneStep, width: int, limit: int) -> Section:
    if step.sampled_lines is None:
        return []
    rows: list[list[str | Text]] = [
        [
            share(total_ms, step.total_ms),
            figure(total_ms),
            plain(place(file, line), "green") if file else plain(function),
            source or "",
        ]
        for file, line, function, source, total_ms in step.sampled_lines.head(limit).iter_rows()
    ]
    columns = [Column(), Column(), Column(left=True, keep_end=True), Column(left=True)]
    return [
        heading("Lines", "ms, from samples: the step was not recorded"),
        *grid(columns, rows, width),
    ]
