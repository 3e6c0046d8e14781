"""The page's view of the critical path, as `Critical` in web/src/payload.ts."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.breakdowns.critical import critical_lanes
from torchblame.analysis.model.run import Run
from torchblame.report.html.figures import Row, rounded, rows
from torchblame.report.html.lines import LineIndex
from torchblame.report.terminal import what_if


def critical_lines(run: Run) -> Iterator[tuple[str, int]]:
    """The lines that the view points at."""
    if run.asked:
        yield from run.asked.lines.select("file", "line").iter_rows()


def critical_view(run: Run, index: LineIndex) -> Row | None:
    if (lanes := critical_lanes(run)) is None:
        return None

    def by(key: str) -> list[Row]:
        sums = lanes.group_by(key, maintain_order=True).agg(pl.sum("ms"))
        return rows(sums.select(pl.col(key).cast(pl.String).alias("name"), "ms"))

    return {
        "ms": rounded(float(lanes["ms"].sum())),
        "steps": len(run.replay.steps),
        "lanes": by("lane"),
        "ranks": by("rank"),
        "what_if": _what_if(run, index),
    }


def _what_if(run: Run, index: LineIndex) -> Row | None:
    if (asked := run.asked) is None:
        return None
    lines = asked.lines
    return {
        "title": what_if.title(asked),
        "outcome": " ".join(
            [what_if.outcome(asked), what_if.limit(asked), *what_if.remarks(asked)]
        ),
        "lines": rows(lines.select(index.ids(lines), "lane", name="function", ms="critical_ms")),
    }
