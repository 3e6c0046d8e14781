"""`report --json`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import msgspec
import polars as pl

from torchblame.analysis.device import device_json
from torchblame.analysis.groups import group
from torchblame.analysis.memory import memory_json
from torchblame.analysis.run import Run

SCHEMA = 1
_DECIMALS = 6  # of a millisecond: the nanoseconds that were recorded


def as_json(run: Run, by: Sequence[str] = ()) -> bytes:
    """Strict JSON in UTF-8: msgspec writes null for a figure that isn't finite."""
    ops = _rows(run.ops)
    for op in ops or ():
        for shapes in op["shapes"] or ():
            shapes["inputs"] = _decoded(shapes["inputs"])
    report = {
        "schema": SCHEMA,
        "recorder": run.recorder,
        "complete": run.complete,
        "stage": run.stage,
        "verdict": run.verdict,
        "steps": asdict(run.summary),
        "phases": _rows(run.phases),
        "memory": memory_json(run.memory),
        "device": device_json(run.device),
        "lines": _rows(run.lines),
        "modules": _rows(run.modules),
        "ops": ops,
        "regions": _rows(run.regions),
        "kernels": _rows(run.kernels),
        "ranks": _rows(run.ranks),
        "findings": _rows(run.findings),
        "warnings": _rows(run.warnings),
    }
    if by:
        report["groups"] = _rows(group(run, by))
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"


def _rows(frame: pl.DataFrame | None) -> list[dict[str, Any]] | None:
    if frame is None:
        return None
    columns = (_rounded(pl.col(name), kind).alias(name) for name, kind in frame.schema.items())
    return frame.select(columns).to_dicts()


def _rounded(column: pl.Expr, kind: pl.DataType) -> pl.Expr:
    if isinstance(kind, pl.List) and isinstance(kind.inner, pl.Struct):
        floats = [field.name for field in kind.inner.fields if field.dtype == pl.Float64]
        fields = (pl.field(name).round(_DECIMALS) for name in floats)
        return column.list.eval(pl.element().struct.with_fields(*fields)) if floats else column
    return column.round(_DECIMALS) if kind == pl.Float64 else column


def _decoded(shapes: str) -> Any:
    try:
        return json.loads(shapes)
    except (ValueError, RecursionError):
        return shapes
