"""`diff --markdown`."""

from collections.abc import Callable
from typing import Any

import polars as pl

from torchblame.analysis.breakdowns.lines import module_name
from torchblame.analysis.diff import Change, Diff
from torchblame.report.markdown.text import Block, code, document, sentence, table, warnings
from torchblame.report.terminal.diff import MOST_LINES, signed, standing_out
from torchblame.report.terminal.text import figure, ms, place, size

Row = dict[str, Any]

_FIGURES = ["change:", "before:", "after:"]


def as_markdown(diff: Diff) -> str:
    unit = "GPU ms per step" if diff.measure == "device" else "ms per step"
    pace = [_pace("Typical step", diff.step), _pace("All time after warm-up, per step", diff.total)]
    memory = [
        [signed(delta, None, size).plain, size(before), size(after), code(device)]
        for device, before, after, delta in diff.memory.iter_rows()
    ]
    phases = [[*_figures(row), row["name"]] for row in diff.phases.to_dicts()]
    modules = diff.modules.with_columns(name=module_name(diff.modules))
    return document(
        [
            [f"## torchblame diff: {code(diff.before)} to {code(diff.after)}"],
            [f"**{sentence(diff.verdict)}**"],
            table("Time", [*_FIGURES, "noise:", "of"], pace),
            table("Phases, ms per step", [*_FIGURES, "phase"], phases),
            _changes(f"Lines, {unit}", "line", diff.lines, _line),
            _changes(f"Modules, {unit}", "module", modules, lambda r: code(r["name"])),
            _changes("Kernels, GPU ms per step", "kernel", diff.kernels, lambda r: code(r["name"])),
            table("Peak memory", [*_FIGURES, "device"], memory),
            ["A change in brackets is within the noise."],
            warnings(diff.warnings),
        ]
    )


def _pace(name: str, change: Change) -> list[str]:
    moved = signed(change.change, change.significant, "{:.1%}".format).plain
    noise = "" if change.noise is None else f"±{change.noise:.1%}"
    return [moved, ms(change.before_ms), ms(change.after_ms), noise, name]


def _figures(row: Row) -> list[str]:
    moved = signed(row["delta_ms"], row["significant"], figure).plain
    return [moved, figure(row["before_ms"]), figure(row["after_ms"])]


def _line(row: Row) -> str:
    where = place(row["file"], row["line"]) if row["file"] else row["function"]
    return f"{code(where)} {code(row['source'])}"


def _changes(
    title: str, kind: str, changes: pl.DataFrame | None, name: Callable[[Row], str]
) -> Block:
    rows = [] if changes is None or changes.is_empty() else standing_out(changes, MOST_LINES)[0]
    cells = [[*_figures(row), name(row), row["status"] or ""] for row in rows]
    return table(title, [*_FIGURES, kind, "status"], cells)
