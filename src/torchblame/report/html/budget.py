"""The page's view of the whole run, as `Budget` in web/src/payload.ts."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.breakdowns.long_steps import longest_steps
from torchblame.analysis.budget.results import Budget
from torchblame.analysis.model.run import Run
from torchblame.report.html.figures import Row, rounded, rows
from torchblame.report.html.lines import LineIndex

_LINES = 40  # in each list


def budget_lines(run: Run) -> Iterator[tuple[str, int]]:
    """The lines that the view points at."""
    if run.budget:
        lists = [lines for *_, lines in _spans(run.budget)]
        for lines in (*lists, longest_steps(run.budget)):
            yield from lines.head(_LINES).select("file", "line").iter_rows()


def budget_view(run: Run, index: LineIndex) -> Row | None:
    if (budget := run.budget) is None:
        return None
    long = longest_steps(budget).head(_LINES)
    rank = pl.when(pl.lit(run.ranks.height > 1)).then("rank").alias("rank")
    return {
        "title": budget.title,
        "ms": rounded(budget.total_ms),
        "parts": rows(budget.parts.select("name", ms="total_ms")),
        "spans": [
            {"name": name, "ms": rounded(ms), "lines": _lines(lines.head(_LINES), index)}
            for name, ms, lines in _spans(budget)
        ],
        "long_steps": rows(
            long.select(
                rank, "stage", "step", "usual_ms", "line_ms", index.ids(long), ms="total_ms"
            )
        ),
    }


def _spans(budget: Budget) -> list[tuple[str, float, pl.DataFrame]]:
    spans = [
        ("after warm-up", budget.steady_ms, budget.steady_lines),
        ("all", budget.total_ms, budget.lines),
    ]
    spans += [
        (name, ms, budget.part_lines.filter(part=name))
        for name, ms in budget.parts.select("name", "total_ms").rows()
    ]
    return [span for span in spans if span[2].height]


def _lines(lines: pl.DataFrame, index: LineIndex) -> list[Row]:
    return rows(lines.select(index.ids(lines), "rough", name="function", ms="total_ms"))
