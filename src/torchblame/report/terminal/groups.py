"""The terminal's `--by` tables: each further key is indented under the one before."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import polars as pl
from rich.text import Text

from torchblame.analysis.breakdowns.lines import module_name
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.groups import group, key_columns
from torchblame.report.file_names import short_names
from torchblame.report.terminal.lines import per_step
from torchblame.report.terminal.text import Column, count, figure, grid, heading, place, plain

Row = dict[str, Any]

_NOTHING_MS = 1e-5
_TITLES = {
    "calls": "calls",
    "self_ms": "self",
    "total_ms": "total",
    "op_ms": "fwd",
    "backward_ms": "bwd",
    "python_ms": "py",
    "device_ms": "GPU",
    "flops_per_s": "GFLOP/s",
    "bytes_per_s": "GB/s",
}


def section(
    run: Run, by: Sequence[str], width: int, limit: int | None, with_shapes: bool = True
) -> list[Text]:
    if with_shapes and by[-1] == "op" and "kernel" not in by and run.costs["shapes"].count():
        by = [*by, "shapes"]
    levels = [run.once(_for_display, tuple(by), depth + 1) for depth in range(len(by))]
    title = heading(f"By {', '.join(by)}", per_step(run))
    if levels[0].is_empty():
        return [title, plain(f"  {_why_empty(by)}")]
    shown = [key for key in _TITLES if key in levels[0].columns and levels[0][key].count()]
    label = _Labels(run)
    rows = []
    for depth, row in _nested(levels, by, limit):
        figures: list[str | Text] = [_cell(row, key, run.summary.divisor) for key in shown]
        for text in label(by[depth], row):
            style = "bold" if depth == 0 and len(by) > 1 else ""
            rows.append([*figures, Text.assemble("  " * depth, text, style=style)])
            figures = [""] * len(shown)
    columns = [*(Column(_TITLES[key]) for key in shown), Column(left=True)]
    return [title, *grid(columns, rows, width)]


def regions(run: Run, width: int, limit: int | None = None) -> list[Text]:
    title = heading("Regions", per_step(run))
    if run.regions.is_empty():
        return [title, plain(f"  {_why_empty(['region'])}")]
    steps = run.summary.divisor
    rows = [
        [count(calls / steps), figure(total_ms / steps), name]
        for name, calls, total_ms in run.regions.head(limit or run.regions.height).iter_rows()
    ]
    return [title, *grid([Column("calls"), Column("total"), Column(left=True)], rows, width)]


def _why_empty(by: Sequence[str]) -> str:
    if "kernel" in by:
        return "No kernels were captured. They need a GPU, and a run without --no-device."
    if "region" in by:
        return 'No regions. Mark one with `with torchblame.region("name"):`.'
    return "Nothing was recorded."


def _for_display(run: Run, by: Sequence[str], depth: int) -> pl.DataFrame:
    rows = group(run, by, depth)
    if "device_backward_ms" in rows.columns:
        rows = rows.with_columns(pl.col("device_ms") + pl.col("device_backward_ms"))
    return rows.filter(pl.sum_horizontal(pl.col("^(total|device)_ms$", "^calls$")) > _NOTHING_MS)


def _nested(
    levels: list[pl.DataFrame], by: Sequence[str], limit: int | None
) -> Iterator[tuple[int, Row]]:
    keys = [key_columns(by, depth) for depth in range(len(by) + 1)]
    below: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for depth, level in enumerate(levels):
        for row in level.iter_rows(named=True):
            below[tuple(row[key] for key in keys[depth])].append(row)

    def walk(depth: int, prefix: tuple[Any, ...]) -> Iterator[tuple[int, Row]]:
        for row in below[prefix][:limit] if depth < len(levels) else ():
            yield depth, row
            yield from walk(depth + 1, tuple(row[key] for key in keys[depth + 1]))

    return walk(0, ())


def _cell(row: Row, key: str, steps: int) -> str:
    if row[key] is None:
        return ""
    if key.endswith("_per_s"):
        return figure(row[key] / 1e9)
    mark = "~" if key == "total_ms" and row.get("estimated_ms") else ""
    return mark + (count if key == "calls" else figure)(row[key] / steps)


def _worker_mark(row: Row) -> Text:
    return plain("  [worker]" * (row.get("process") == "worker"), "yellow")


class _Labels:
    def __init__(self, run: Run) -> None:
        self._sources = {(f, n): s for f, n, s in run.lines["file", "line", "source"].iter_rows()}
        named = run.modules.select("root", "path", name=module_name(run.modules))
        self._modules = {(root, path): name for root, path, name in named.iter_rows()}
        self._files = short_names(run.stacks["file"].drop_nulls().unique())
        self._special: dict[str, Callable[[Row], list[Text]]] = {
            "line": self._line,
            "function": self._function,
            "module": self._module,
            "stack": self._stack,
            "shapes": lambda row: [plain(row["shapes"], "dim")] if row["shapes"] else [],
        }

    def __call__(self, key: str, row: Row) -> list[Text]:
        if key in self._special:
            return self._special[key](row)
        return [plain(f"(no {key})" if row[key] is None else row[key])]

    def _line(self, row: Row) -> list[Text]:
        if row["file"] is None:
            return [plain(row["function"] or "(no line)")]
        what = self._sources.get((row["file"], row["line"])) or row["function"]
        where = plain(place(row["file"], row["line"]), "green")
        return [Text.assemble(where, _worker_mark(row), plain(f"  {what}"))]

    def _function(self, row: Row) -> list[Text]:
        if row["file"] is None:
            return [plain(row["function"] or "(no function)")]
        file = plain(f"  {self._files[row['file']]}", "green")
        return [Text.assemble(plain(row["function"]), file, _worker_mark(row))]

    def _module(self, row: Row) -> list[Text]:
        return [plain(self._modules.get((row["root"], row["path"]), row["path"] or "(no module)"))]

    def _stack(self, row: Row) -> list[Text]:
        frames = (row["stack"] or "(no stack)").split("\n")
        names = [
            frame.replace("\\", "/").rpartition("/")[2] + (f" ×{times:,}" if times > 1 else "")
            for frame, times in ((f, len(list(same))) for f, same in groupby(reversed(frames)))
        ]
        innermost = Text.assemble(plain(names[0]), _worker_mark(row))
        return [innermost, *(plain(f"  from {name}", "dim") for name in names[1:])]
