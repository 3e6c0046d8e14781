"""`torchblame diff`, in a terminal and as JSON."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import msgspec
import polars as pl
from rich.text import Text

from torchblame.analysis.breakdowns.lines import module_name
from torchblame.analysis.diff import Change, Diff
from torchblame.report.json_report import SCHEMA, as_rows
from torchblame.report.terminal import text
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.screen import warning_section
from torchblame.report.terminal.text import Column, figure, grid, heading, plain

Row = dict[str, Any]

MOST_LINES, _MOST_ROWS = 10, 6
_FIGURES = [Column("change"), Column("before"), Column("after")]


def as_json(diff: Diff) -> bytes:
    tables = ("phases", "lines", "modules", "kernels", "memory", "warnings")
    report = {
        "schema": SCHEMA,
        "verdict": diff.verdict,
        "step": asdict(diff.step),
        "total": asdict(diff.total),
        "measure": diff.measure,
        **{name: as_rows(getattr(diff, name)) for name in tables},
    }
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"


def sections(diff: Diff, width: int) -> list[Section]:
    unit = "GPU ms per step" if diff.measure == "device" else "ms per step"
    sides = [[label, name] for label, name in (("before", diff.before), ("after", diff.after))]
    return [
        [
            heading("torchblame diff"),
            *grid([Column(left=True), Column(left=True, keep_end=True)], sides, width),
        ],
        [plain(diff.verdict, "bold")],
        _total(diff),
        _step(diff, width),
        _lines(diff.lines, unit, width),
        _named(
            "Modules",
            diff.modules.with_columns(name=module_name(diff.modules)),
            unit,
            width,
            _module,
        ),
        _named("Kernels", diff.kernels, "GPU ms per step", width, lambda row: row["name"]),
        _memory(diff, width),
        warning_section(diff.warnings, width),
    ]


def signed(delta: float | None, clear: bool | None, show: Callable[[float], str]) -> Text:
    """What may be noise is in brackets, which shows without colour too."""
    if delta is None:
        return plain(text.UNKNOWN)
    size = show(abs(delta))
    with_sign = (
        size if not float(size.rstrip("%").split()[0]) else f"{'+' if delta > 0 else '−'}{size}"
    )
    if clear is False:
        return plain(f"({with_sign})", "dim")
    return plain(with_sign, "red" if delta > 0 else "green" if delta else "")


def _figures(row: Row) -> list[str | Text]:
    status = row.get("status")
    return [
        signed(row["delta_ms"], row["significant"], figure),
        "" if status == "added" else figure(row["before_ms"]),
        "" if status == "removed" else figure(row["after_ms"]),
    ]


def _headline(title: str, change: Change) -> Text:
    return Text.assemble(
        (title, "bold"),
        f"  {text.ms(change.before_ms)} before, {text.ms(change.after_ms)} after  ",
        signed(change.change, change.significant, "{:.1%}".format),
        plain("" if change.noise is None else f"  noise ±{change.noise:.1%}", "dim"),
    )


def _total(diff: Diff) -> Section:
    note = plain("  All time after warm-up, per step: what lies between steps too.", "dim")
    return [_headline("Total", diff.total), note]


def _step(diff: Diff, width: int) -> Section:
    title = _headline("Step", diff.step)
    if diff.phases.is_empty():
        return [title]
    rows = [[*_figures(row), row["name"]] for row in diff.phases.to_dicts()]
    return [title, *grid([*_FIGURES, Column("ms per recorded step", left=True)], rows, width)]


def standing_out(changes: pl.DataFrame, most: int) -> tuple[list[Row], list[Text]]:
    """The rows that stand out from noise or were edited, and a note on the rest."""
    stands_out = pl.col("significant").fill_null(pl.col("delta_ms") != 0)
    is_large = pl.col("delta_ms").abs() >= pl.col("delta_ms").abs().max() / 100
    rows = changes.filter(stands_out | pl.col("status").is_not_null(), is_large).head(most)
    rest = changes.height - rows.height
    if rows.is_empty():
        return [], [plain(f"  None of {rest:,} changed by more than noise.", "dim")]
    note = f"  {rest:,} more, smaller or within noise: --json"
    return rows.to_dicts(), [plain(note, "dim")] * bool(rest)


def _lines(lines: pl.DataFrame, unit: str, width: int) -> Section:
    if not lines["file"].count():
        return []
    shown, note = standing_out(lines, MOST_LINES)
    rows: list[list[str | Text]] = []
    for row in shown:
        where = text.place(row["file"], row["line"]) if row["file"] else ""
        marks = [
            row["status"],
            row["process"] == "worker" and "in a worker",
            row["whole_run"] and "over the whole run",
        ]
        detail = "  ".join(filter(None, [row["function"], *marks]))
        name = Text.assemble(plain(where), plain(f"  {detail}" if where else detail, "dim"))
        rows.append([*_figures(row), name])
        sources = {
            "added": [("+ ", row["source"])],
            "removed": [("- ", row["source"])],
            "edited": [("- ", row["before_source"]), ("+ ", row["source"])],
        }.get(row["status"], [("  ", row["source"])])
        rows += [["", "", "", plain(sign + source, "cyan")] for sign, source in sources if source]
    table = grid([*_FIGURES, Column(left=True)], rows, width) if rows else []
    return [heading("Lines", unit), *table, *note]


def _module(row: Row) -> str:
    return f"{row['name']}  {row['class']}" if row["path"] else str(row["root"])


def _named(
    title: str, changes: pl.DataFrame | None, unit: str, width: int, name: Callable[[Row], str]
) -> Section:
    if changes is None or changes.is_empty():
        return []
    shown, note = standing_out(changes, _MOST_ROWS)
    rows = [[*_figures(row), "  ".join(filter(None, [row["status"], name(row)]))] for row in shown]
    table = grid([*_FIGURES, Column(left=True)], rows, width) if rows else []
    return [heading(title, unit), *table, *note]


def _memory(diff: Diff, width: int) -> Section:
    rows: list[list[str | Text]] = [
        [signed(delta, None, text.size), text.size(before), text.size(after), device]
        for device, before, after, delta in diff.memory.iter_rows()
    ]
    table = grid([*_FIGURES, Column(left=True)], rows, width)
    return [heading("Peak memory"), *table] if rows else []
