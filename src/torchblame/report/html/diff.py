"""What the page of a diff shows, as `Diff` in web/src/payload.ts."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import polars as pl

from torchblame.analysis.breakdowns.lines import module_name
from torchblame.report.file_names import short_names
from torchblame.report.html.document import Payload
from torchblame.report.html.figures import Row, rows, shortened

if TYPE_CHECKING:
    from torchblame.analysis.diff.results import Diff

_ROWS = 1_500  # of each table, largest change first


def diff_payload(diff: Diff) -> Payload:
    names = short_names(diff.lines["file"].drop_nulls().unique().to_list())
    file = pl.col("file").replace_strict(names, default=None, return_dtype=pl.String)
    function = pl.col("function").fill_null("")
    memory = diff.memory.rename(lambda column: column.replace("_bytes", "_ms"))
    return {
        "kind": "diff",
        "title": f"{diff.before} → {diff.after}".encode(errors="replace").decode(),
        "facts": [],
        "verdict": diff.verdict,
        "measure": diff.measure,
        "step": asdict(diff.step),
        "total": asdict(diff.total),
        "phases": _changes(diff.phases, pl.col("name")),
        "lines": _changes(
            diff.lines,
            pl.coalesce(pl.format("{}:{}", file, "line"), function),
            source=shortened(pl.coalesce("source", pl.when(file.is_not_null()).then(function))),
            was=shortened(pl.when(status="edited").then("before_source")),
            worker=pl.col("process") == "worker",
            whole_run=pl.col("whole_run"),
        ),
        "modules": _changes(diff.modules, module_name(diff.modules)),
        "kernels": [] if diff.kernels is None else _changes(diff.kernels, pl.col("name")),
        "memory": _changes(memory, pl.col("device")),
        "warnings": diff.warnings.to_dicts(),
    }


def _changes(table: pl.DataFrame, name: pl.Expr, **more: pl.Expr) -> list[Row]:
    marks = [
        pl.col(column) if column in table.columns else pl.lit(None).alias(column)
        for column in ("significant", "status")
    ]
    figures = {key: f"{key}_ms" for key in ("before", "after", "delta")}
    return rows(table.head(_ROWS).select(*marks, name=name, **figures, **more))
