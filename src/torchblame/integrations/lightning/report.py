"""The text report, shaped by `PyTorchProfiler`'s table arguments."""

import json
import os
from collections.abc import Mapping
from typing import Any

from torchblame.api import profile
from torchblame.errors import printable

Row = dict[str, Any]

_OPERATOR_ORDERS = {
    "cpu_time": "mean_ms",
    "cpu_time_total": "total_ms",
    "self_cpu_time_total": "self_ms",
    "cuda_time": "mean_device_ms",
    "cuda_time_total": "device_ms",
    "self_cuda_time_total": "device_ms",
    "count": "calls",
}
# Memory is blamed on lines, so these sort a table of lines.
_MEMORY_ORDERS = (
    "cpu_memory_usage",
    "cuda_memory_usage",
    "self_cpu_memory_usage",
    "self_cuda_memory_usage",
)
_WIDTHS = {"max_name_column_width": 55, "max_shapes_column_width": 80, "max_src_column_width": 75}
_PER_MS = {"s": 1e-3, "ms": 1.0, "us": 1e3}


class ReportStyle:
    def __init__(
        self,
        row_limit: int,
        sort_by_key: str | None,
        by_shapes: bool,
        modules: bool,
        table_kwargs: Mapping[str, Any],
    ) -> None:
        if not isinstance(row_limit, int) or row_limit < -1 or row_limit == 0:
            raise ValueError(f"row_limit must be at least 1, or -1 for all rows, not {row_limit!r}")
        if sort_by_key not in (None, *_OPERATOR_ORDERS, *_MEMORY_ORDERS):
            choices = ", ".join([*_OPERATOR_ORDERS, *_MEMORY_ORDERS])
            raise ValueError(f"sort_by_key must be one of {choices}, not {sort_by_key!r}")
        self._table = {**_WIDTHS, "header": None, "time_unit": "ms"}
        for key, value in table_kwargs.items():
            if key not in self._table:
                raise ValueError(f"table_kwargs takes {', '.join(self._table)}, not {key!r}")
            if value is None and key not in _WIDTHS:
                continue
            if key == "time_unit" and value not in _PER_MS:
                raise ValueError(f"table_kwargs: time_unit must be s, ms or us, not {value!r}")
            if key in _WIDTHS and not (value is None or (isinstance(value, int) and value > 1)):
                raise ValueError(f"table_kwargs: {key} must be 2 or more, or None, not {value!r}")
            self._table[key] = value
        self._limit = row_limit if row_limit > 0 else None
        self._order = sort_by_key
        self._by_shapes = by_shapes
        self._modules = modules

    def text(self, profiler: profile, stage: str) -> str:
        options = ("--stage", stage, "--top", str(self._limit or 0))
        views = [()] if self._modules else [("--by", "phase"), ("--by", "line")]
        texts = (profiler.summary(*options, *view).rstrip() for view in views)
        # Each view repeats the title and the warnings.
        parts = dict.fromkeys(part for text in texts for part in text.split("\n\n"))
        data = json.loads(profiler.summary("--stage", stage, "--json"))
        table = self._memory_table if self._order in _MEMORY_ORDERS else self._operator_table
        header = [str(self._table["header"])] if self._table["header"] else []
        return "\n\n".join([*parts, "\n".join(header + table(data))]) + "\n"

    def _operator_table(self, data: Row) -> list[str]:
        rows = data["ops"]
        if self._by_shapes:
            rows = [{**op, **shape} for op in rows for shape in op["shapes"] or [{}]]
        on_device = any(row["device_ms"] is not None for row in rows)
        order = self._order or ("cuda_time_total" if on_device else "cpu_time_total")
        for row in rows:
            row["mean_ms"] = row["total_ms"] / (row["calls"] or 1)
            row["mean_device_ms"] = (row["device_ms"] or 0) / (row["calls"] or 1)
        rows.sort(
            key=lambda row: (row[_OPERATOR_ORDERS[order]] or 0, row["total_ms"]), reverse=True
        )
        rows = rows[: self._limit]

        unit = str(self._table["time_unit"])
        times = {"self": "self_ms", "total": "total_ms", "mean": "mean_ms"}
        if on_device:
            times["GPU"] = "device_ms"
        figures = {"calls": [f"{row['calls']:,.0f}" for row in rows]}
        for title, key in times.items():
            figures[f"{title} {unit}"] = [_time(row[key], unit) for row in rows]
        labels = {"operator": [self._cut(row["name"], "name") for row in rows]}
        if self._by_shapes:
            labels["input shapes"] = [
                self._cut(str(row.get("inputs", "")), "shapes") for row in rows
            ]
        labels["mostly from"] = [self._places(row["lines"][:1]) for row in rows]
        return [_heading("Operators", order, data), *_columns(figures, labels)]

    def _memory_table(self, data: Row) -> list[str]:
        rows = [row for row in data["lines"] if row["alloc_bytes"]]
        rows = sorted(rows, key=lambda row: -row["alloc_bytes"])[: self._limit]
        figures = {"allocated bytes": [f"{row['alloc_bytes']:,.0f}" for row in rows]}
        labels = {
            "line": [self._places([row]) for row in rows],
            "source": [self._cut(row["source"] or "", "src") for row in rows],
        }
        return [_heading("Lines", str(self._order), data), *_columns(figures, labels)]

    def _places(self, lines: list[Row]) -> str:
        places = (f"{os.path.basename(row['file'])}:{row['line']}" for row in lines if row["file"])
        return self._cut(", ".join(places), "src")

    def _cut(self, text: str, column: str) -> str:
        text, width = printable(text), self._table[f"max_{column}_column_width"]
        return text[: width - 1] + "…" if isinstance(width, int) and len(text) > width else text


def _heading(title: str, order: str, data: Row) -> str:
    return f"{title} by {order}  summed over the recorded steps ({data['steps']['recorded']})"


def _time(ms: float | None, unit: str) -> str:
    decimals = {"s": 6, "ms": 3, "us": 0}[unit]
    return "" if ms is None else f"{ms * _PER_MS[unit]:,.{decimals}f}"


def _columns(figures: dict[str, list[str]], labels: dict[str, list[str]]) -> list[str]:
    columns = []
    for group, align in ((figures, str.rjust), (labels, str.ljust)):
        for title, cells in group.items():
            width = max(map(len, [title, *cells]))
            columns.append([align(cell, width) for cell in [title, *cells]])
    return [("  " + "  ".join(row)).rstrip() for row in zip(*columns, strict=True)]
