"""The terminal's lists of source lines."""

from collections import Counter
from typing import Any

import polars as pl
from rich.text import Text

from torchblame.analysis.run import Run
from torchblame.report import text
from torchblame.report.text import BACKWARD, FORWARD, PYTHON, figure, heading, plain, shorten

_HOST = {"fwd": ("op_ms", FORWARD), "bwd": ("backward_ms", BACKWARD), "py": ("python_ms", PYTHON)}
_DEVICE = {"fwd": ("device_ms", FORWARD), "bwd": ("device_backward_ms", BACKWARD)}
_NAMES = {FORWARD: "forward", BACKWARD: "backward", PYTHON: "Python, I/O, waiting"}
_CELL = 6
_SMALLEST_SHARE = 0.005
_NO_LINE = {
    "(unexplained)": "no stack is known for this time",
    "(compiling)": "torch.compile at work",
    "(profiler)": "torchblame's own work",
}
_ON_LOOP = pl.col("loop") & (pl.col("process") == "main")

Parts = dict[str, tuple[str, tuple[str, str]]]


def per_step(run: Run) -> str:
    return "ms per step" if run.summary.recorded else "ms in the whole trace"


def sections(run: Run, width: int, limit: int | None) -> list[list[Text]]:
    """The loop's lines, then the workers' and the other threads'. `limit` None lists them all."""
    few = limit and max(limit // 2, 1)
    found = [_section(run, "Lines", per_step(run), _ON_LOOP, _HOST, width, limit)]
    if run.device:
        on_device = run.device.bound == "device"
        if on_device:
            found = [
                _section(run, "Lines by host time", per_step(run), _ON_LOOP, _HOST, width, few)
            ]
        rows = limit if on_device else few
        device = _section(
            run, "Lines by GPU time", per_step(run), pl.lit(True), _DEVICE, width, rows
        )
        found.insert(0 if on_device else 1, device)

    wait: float = run.phases.filter(name="data")["total_ms"].item()
    detail = f"the loop waits {text.ms(wait / run.summary.divisor)} a step for these"
    in_worker = pl.col("process") == "worker"
    found.append(_section(run, "DataLoader workers", detail, in_worker, _HOST, width, few))
    beside = ~pl.col("loop") & ~in_worker
    found.append(_section(run, "Other threads", per_step(run), beside, _HOST, width, few))
    return found


def _section(
    run: Run, title: str, detail: str, chosen: pl.Expr, parts: Parts, width: int, limit: int | None
) -> list[Text]:
    cost = pl.sum_horizontal(column for column, _ in parts.values())
    lines = run.lines.filter(chosen).with_columns(cost=cost).filter(pl.col("cost") > 0)
    if not lines["file"].count():
        return []
    lines = lines.sort("cost", descending=True, maintain_order=True)
    whole, steps = float(lines["cost"].sum()), run.summary.divisor
    shown = lines
    if limit:
        visible = pl.col("cost") >= _SMALLEST_SHARE * whole
        # Time with no line stays in sight however far down it comes.
        shown = lines.filter(visible, (pl.int_range(pl.len()) < limit) | pl.col("file").is_null())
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
    out = [heading(title, detail), Text.assemble((titles, "dim"), "  ", legend)]
    places = _places(rows)
    for row, values in zip(rows, figures, strict=True):
        numbers = Text.assemble(
            (text.share(row["cost"], whole).rjust(5) + values[0].rjust(cell), "bold"),
            "".join(value.rjust(cell) for value in values[1:]),
        )
        stacked = [(row[column], shade) for column, shade in parts.values()]
        drawn = text.bar(stacked, rows[0]["cost"], left - 2)
        drawn.pad_right(left - 2 - len(drawn))
        where, what = _describe(run, row, places, width - left - 2)
        out += [Text.assemble(numbers, "  ", where), Text.assemble("  ", drawn, "  ", what)]
    if hidden := lines.height - shown.height:
        rest = whole - float(shown["cost"].sum())
        sums = text.share(rest, whole).rjust(5) + figure(rest / steps).rjust(cell)
        more = f"{text.plural(hidden, 'more line')}: --by line"
        out.append(plain(f"{sums.ljust(left)}  {more}", "dim"))
    return [shorten(line, width) for line in out]


def _places(rows: list[dict[str, Any]]) -> dict[str, str]:
    """A file goes by its name, or by as much of its path as tells it from the others."""
    paths = {row["file"]: row["file"].replace("\\", "/").split("/") for row in rows if row["file"]}
    names: dict[str, str] = {}
    for depth in range(1, max(map(len, paths.values()), default=0) + 1):
        ends = {file: "/".join(parts[-depth:]) for file, parts in paths.items()}
        uses = Counter(ends.values())
        for file, end in ends.items():
            if uses[end] == 1 and not end.startswith("__"):
                names.setdefault(file, end)
    return {file: names.get(file, file) for file in paths}


def _describe(
    run: Run, row: dict[str, Any], places: dict[str, str], room: int
) -> tuple[Text, Text]:
    if row["file"] is None:
        thread = "" if row["loop"] else f"  [{row['thread']}]"
        return plain(row["function"] + thread), plain(_NO_LINE.get(row["function"], ""), "dim")
    notes = []
    if not row["loop"]:
        notes.append(f"[{row['thread']}]")
    if row["recompute_ms"]:
        notes.append(f"recomputed {figure(row['recompute_ms'] / run.summary.divisor)}")
    if row["max_ms"] and row["max_ms"] > 1.25 * row["total_ms"]:
        notes.append(f"rank {row['max_rank']}: {figure(row['max_ms'] / run.summary.divisor)}")
    where = shorten(plain(f"{places[row['file']]}:{row['line']}", "green"), room, keep_end=True)
    where = Text.assemble(where, *(plain(f"  {note}", "yellow") for note in notes))
    function = row["function"].rpartition("<locals>.")[2]
    if row["source"] is None:
        return where, plain(f"in {function}")
    if function != "<module>" and room - where.cell_len > 8:
        where.append_text(plain(f"  {function}", "dim"))
    return where, plain(row["source"])
