"""Where the whole run went: each part, with its costliest lines."""

from collections.abc import Collection
from typing import Any

import polars as pl
from rich.text import Text

from torchblame.analysis.budget.results import OWN_WORK, Budget
from torchblame.analysis.time.costs import PROFILER, UNEXPLAINED
from torchblame.report.terminal import text
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import Column, grid, ms, plain

_SMALLEST_PART, _SMALLEST_OWN_WORK = 0.01, 0.1  # of the run; smaller ones are only named
# A part shows its costliest line. Of the others, the first screen has room for a few large ones.
_MORE_LINES, _SMALLEST_MORE = 2, 0.1
_COLUMNS = [Column(left=True), Column(), Column(), Column(), Column(left=True)]


def section(
    budget: Budget | None,
    width: int,
    limit: int | None = None,
    waits: Collection[tuple[str, int]] = (),
    complete: bool = True,
) -> Section:
    """`limit` is how many lines to show beyond each part's first, however small.

    `waits` are the lines that only wait for other ranks, and so don't stand for a part.
    """
    if budget is None or not budget.total_ms:
        return []
    least = pl.when(name=OWN_WORK).then(_SMALLEST_OWN_WORK).otherwise(_SMALLEST_PART)
    is_shown = pl.col("total_ms") >= least * budget.total_ms
    parts, trifles = budget.parts.filter(is_shown), budget.parts.filter(~is_shown)
    lines = _chosen_lines(budget, parts["name"].to_list(), limit, waits)
    notes = ["as far as it was written"] * (not complete) + ["~ is rough"] * lines["rough"].any()
    trifles = trifles.filter(pl.col("total_ms") >= 1).sort("total_ms", descending=True)
    notes += [f"{name} {ms(total_ms)}" for name, total_ms in trifles.iter_rows()]
    title = Text.assemble((budget.title, "bold"), f"  {ms(budget.total_ms)}")
    for index, note in enumerate(notes):
        aside = plain((" · " if index else "   ") + note, "dim")
        if title.cell_len + aside.cell_len > width:
            break
        title.append_text(aside)
    rows: list[list[str | Text]] = []
    for name, total_ms in parts.iter_rows():
        head = [name, ms(total_ms), text.share(total_ms, budget.total_ms)]
        for cells in [*map(_cells, lines.filter(part=name).to_dicts())] or [["", ""]]:
            rows.append([*head, *cells])
            head = [""] * len(head)
    return [text.shorten(title, width), *grid(_COLUMNS, rows, width)]


def _chosen_lines(
    budget: Budget, parts: list[str], limit: int | None, waits: Collection[tuple[str, int]]
) -> pl.DataFrame:
    lines = budget.part_lines.filter(pl.col("part").is_in(parts))
    lines = lines.filter(~pl.col("function").is_in([UNEXPLAINED, PROFILER]))
    if waits:
        lines = lines.sort(
            pl.Series([at in waits for at in lines["file", "line"].rows()], dtype=pl.Boolean),
            maintain_order=True,
        )
    is_first = pl.col("part").is_first_distinct()
    least_ms = 0 if limit else _SMALLEST_MORE * budget.total_ms
    more = lines.filter(~is_first, pl.col("total_ms") >= least_ms).head(limit or _MORE_LINES)
    return pl.concat([lines.filter(is_first), more])


def _cells(line: dict[str, Any]) -> list[str | Text]:
    figure = "~" * line["rough"] + ms(line["total_ms"])
    if line["file"] is None:
        return [figure, line["function"]]
    where = plain(text.place(line["file"], line["line"]), "green")
    what = line["source"] or f"in {line['function']}"
    return [figure, Text.assemble(where, plain(f"  {what}"))]
