"""The terminal's lists of source lines."""

from typing import Any

import polars as pl
from rich.text import Text

from torchblame.analysis.breakdowns.lines import ranks_by_device
from torchblame.analysis.device.limits import on_device
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.costs import COMPILING, PROFILER, UNATTRIBUTED, UNEXPLAINED
from torchblame.analysis.waits.verdict import waiting_lines
from torchblame.report.file_names import short_names
from torchblame.report.terminal import text
from torchblame.report.terminal.text import (
    BACKWARD,
    FORWARD,
    PYTHON,
    figure,
    heading,
    plain,
    shorten,
)

_HOST = {"fwd": ("op_ms", FORWARD), "bwd": ("backward_ms", BACKWARD), "py": ("python_ms", PYTHON)}
_DEVICE = {"fwd": ("device_ms", FORWARD), "bwd": ("device_backward_ms", BACKWARD)}
_NAMES = {FORWARD: "forward", BACKWARD: "backward", PYTHON: "Python, I/O, waiting"}
_CELL = 6
_SMALLEST_SHARE = 0.005
# Of a line's time. Below it, the line mostly waits, or runs beside what limits the step.
_MOSTLY_CRITICAL = 0.5
_SMALLEST_ESTIMATE = 0.02  # of a line's time, to be marked
_NO_LINE = {
    UNEXPLAINED: "no stack is known for this time",
    UNATTRIBUTED: "kernels whose launch was not captured",
    COMPILING: "torch.compile at work",
    PROFILER: "torchblame's own work",
}
_ON_LOOP = pl.col("loop") & (pl.col("process") == "main")

Parts = dict[str, tuple[str, tuple[str, str]]]


def per_step(run: Run) -> str:
    return "ms per step" if run.summary.recorded else "ms in the whole trace"


def sections(run: Run, width: int, limit: int, brief: bool = False) -> list[list[Text]]:
    """The loop's lines, then the workers' and the other threads'.

    `brief` leaves out trifles, and gives all but the first list half as many rows.
    """
    unit, in_worker = per_step(run), pl.col("process") == "worker"
    lists = [
        (
            "Lines by host time" if run.device or on_device(run.metas[0]) else "Lines",
            unit,
            _ON_LOOP,
            _HOST,
        )
    ]
    if run.device:
        by_kernels = "Lines by GPU time", unit, pl.lit(True), _DEVICE
        lists.insert(0 if ranks_by_device(run) else 1, by_kernels)
    # A thread that idles can't be told from one that runs Python, and most of them idle.
    in_ops = (pl.col("total_ms") > pl.col("python_ms")) | (not brief)
    wait = run.phases.filter(name="data")["total_ms"].item() / run.summary.divisor
    lists += [
        (
            "DataLoader workers",
            f"{unit}; the loop waits {text.ms(wait)} for them",
            in_worker,
            _HOST,
        ),
        ("Other threads", unit, ~pl.col("loop") & ~in_worker & in_ops, _HOST),
    ]
    if not run.lines["file"].count():
        return [[] for _ in lists]
    found = []
    for index, (title, detail, chosen, parts) in enumerate(lists):
        rows = limit // 2 if brief and index else limit
        least_ms = _SMALLEST_SHARE * run.summary.recorded_ms * brief
        table = _table(run, run.lines.filter(chosen), parts, width, rows, least_ms)
        found.append([shorten(heading(title, detail), width), *table] if table else [])
    return found


def _table(
    run: Run, lines: pl.DataFrame, parts: Parts, width: int, limit: int, least_ms: float
) -> list[Text]:
    cost = pl.sum_horizontal(column for column, _ in parts.values())
    lines = lines.with_columns(cost=cost).filter(pl.col("cost") > 0)
    if not lines["file"].count():
        return []
    lines = lines.sort("cost", descending=True, maintain_order=True)
    whole, steps = float(lines["cost"].sum()), run.summary.divisor
    # On the first screen, time with no line stays in sight however far down it comes.
    has_no_line = pl.col("function").is_in([UNEXPLAINED, UNATTRIBUTED]) & (least_ms > 0)
    # There, torchblame's own work takes no line's place either.
    is_own = (pl.col("function") == PROFILER) & (least_ms > 0)
    shown = lines.filter(((~is_own).cum_sum() <= limit) | has_no_line, pl.col("cost") >= least_ms)
    if not shown.height:
        return []
    rows = shown.to_dicts()
    figures = [
        [figure(row[key] / steps) for key in ("cost", *(c for c, _ in parts.values()))]
        for row in rows
    ]
    cell = max([_CELL, *(len(value) + 1 for values in figures for value in values)])
    left = 5 + cell * (len(parts) + 1)

    titles = "".join(title.rjust(cell) for title in ("total", *parts)).rjust(left)
    legend = Text("  ").join(
        Text.assemble((glyph, colour), (f" {_NAMES[glyph, colour]}", "dim"))
        for _, (glyph, colour) in parts.values()
    )
    out = [Text.assemble((titles, "dim"), "  ", legend)]
    places = short_names(row["file"] for row in rows if row["file"])
    waits = run.once(waiting_lines)
    for row, values in zip(rows, figures, strict=True):
        numbers = Text.assemble(
            (text.share(row["cost"], whole).rjust(5) + values[0].rjust(cell), "bold"),
            "".join(value.rjust(cell) for value in values[1:]),
        )
        stacked = [(row[column], shade) for column, shade in parts.values()]
        drawn = text.bar(stacked, rows[0]["cost"], left - 2)
        drawn.pad_right(left - 2 - len(drawn))
        where, what = _describe(run, row, places, width - left - 2, waits)
        if row["file"] is None and least_ms:
            out.append(Text.assemble(numbers, "  ", where, "  ", what))
            continue
        out += [Text.assemble(numbers, "  ", where), Text.assemble("  ", drawn, "  ", what)]
    if hidden := lines.height - shown.height:
        rest = whole - float(shown["cost"].sum())
        sums = text.share(rest, whole).rjust(5) + figure(rest / steps).rjust(cell)
        more = f"{text.plural(hidden, 'more line')}: --by line"
        out.append(plain(f"{sums.ljust(left)}  {more}", "dim"))
    return [shorten(line, width) for line in out]


def _describe(
    run: Run, row: dict[str, Any], places: dict[str, str], room: int, waits: set[tuple[str, int]]
) -> tuple[Text, Text]:
    if row["file"] is None:
        thread = "" if row["loop"] else f"  [{row['thread']}]"
        why = _NO_LINE.get(row["function"], "")
        unsampled = run.metas[0].lines == "sampled" and row["python_ms"] == row["total_ms"]
        if row["function"] == UNEXPLAINED and unsampled:
            why = "Python that no sample hit"
        return plain(row["function"] + thread), plain(why, "dim")
    notes = []
    if not row["loop"]:
        notes.append(f"[{row['thread']}]")
    if row["recompute_ms"]:
        notes.append(f"recomputed {figure(row['recompute_ms'] / run.summary.divisor)}")
    if row["estimated_ms"] > _SMALLEST_ESTIMATE * row["total_ms"]:
        notes.append(f"estimated ~{figure(row['estimated_ms'] / run.summary.divisor)}")
    if row["max_ms"] and row["max_ms"] > 1.25 * row["total_ms"]:
        notes.append(f"rank {row['max_rank']}: {figure(row['max_ms'] / run.summary.divisor)}")
    if (row["file"], row["line"]) in waits:
        notes.insert(0, "waits for a rank")
    elif row["critical_ms"] is not None and row["critical_ms"] < _MOSTLY_CRITICAL * row["cost"]:
        notes.append(f"critical {figure(row['critical_ms'] / run.summary.divisor)}")
    where = shorten(plain(f"{places[row['file']]}:{row['line']}", "green"), room, keep_end=True)
    where = Text.assemble(where, *(plain(f"  {note}", "yellow") for note in notes))
    function = row["function"].rpartition("<locals>.")[2]
    if row["source"] is None:
        return where, plain(f"in {function}")
    if function != "<module>" and room - where.cell_len > 8:
        where.append_text(plain(f"  {function}", "dim"))
    return where, plain(row["source"])
