"""The terminal report's comparison of ranks."""

from collections.abc import Sequence

import polars as pl
from rich.text import Text

from torchblame.analysis.breakdowns.ranks import ranks_per_step
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import PHASES
from torchblame.analysis.ranks import Ranks, Straggler
from torchblame.report.terminal.memory import sentence, source
from torchblame.report.terminal.text import Column, figure, grid, heading, ms, place, plain, plural

_MOST_RANKS = 8


def section(run: Run, width: int) -> list[Text]:
    ranks: Ranks = run.rank_comparison
    if ranks.table.height < 2 or run.steps.is_empty():
        return []
    straggler = ranks.straggler
    table = ranks_per_step(run)
    shown = _extremes(table, straggler)
    rows: list[Sequence[str | Text]] = [
        (
            str(rank),
            *map(figure, times),
            plain("straggler" if straggler and straggler.rank == rank else "", "bold red"),
        )
        for rank, *times in shown.select("rank", "median_ms", *PHASES, "wait_ms").iter_rows()
    ]
    titles = ("rank", "median", *PHASES, "waiting")
    lines = [
        heading("Ranks", "ms a step"),
        *grid([*map(Column, titles), Column(left=True)], rows, width),
    ]
    if shown.height < table.height:
        note = f"These wait the least and the most, of {table.height}; --json has them all."
        lines += sentence(note, width, "dim")
    if straggler:
        return lines + _straggler(run, straggler, width)
    if table["wait_ms"].count() and not run.stall:
        lines += sentence("No rank holds the others up by much, step after step.", width, "dim")
    return lines


def _extremes(table: pl.DataFrame, straggler: Straggler | None) -> pl.DataFrame:
    order = pl.col("wait_ms").fill_null(0).rank("ordinal")
    half = _MOST_RANKS // 2
    named = pl.col("rank") == (straggler.rank if straggler else -1)
    return table.filter((order <= half) | (order + half > pl.len()) | named)


def _straggler(run: Run, straggler: Straggler, width: int) -> list[Text]:
    often = f"{straggler.late_steps} of {plural(straggler.steps, 'step')}"
    text = f"The others wait {ms(straggler.loss_ms)} a step for rank {straggler.rank} ({often})."
    if straggler.file is None:
        return sentence(f"{text} No one line explains it.", width)
    row = (
        f"+{ms(straggler.line_ms)} in {straggler.phase}",
        place(straggler.file, straggler.line),
        source(run, straggler.file, straggler.line),
    )
    columns = [Column(), Column(left=True, keep_end=True), Column(left=True)]
    return [*sentence(f"{text} It loses the time here:", width), *grid(columns, [row], width)]
