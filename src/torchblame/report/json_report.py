"""`report --json`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import msgspec
import polars as pl

from torchblame.analysis.breakdowns.long_steps import longest_steps
from torchblame.analysis.breakdowns.one_step import OneStep
from torchblame.analysis.budget.results import Budget
from torchblame.analysis.device import device_json
from torchblame.analysis.memory import host_memory_json, memory_json
from torchblame.analysis.model.run import Run
from torchblame.analysis.plan.advice import advice
from torchblame.analysis.replay.what_if import WhatIf
from torchblame.analysis.roofline.results import roofline_json
from torchblame.analysis.time.generation import GENERATION
from torchblame.analysis.time.groups import group

SCHEMA = 1
_DECIMALS = 6  # of a millisecond: the nanoseconds that were recorded


def as_json(run: Run, by: Sequence[str] = (), step: OneStep | None = None) -> bytes:
    """Strict JSON in UTF-8: msgspec writes null for a figure that isn't finite."""
    ops = as_rows(run.ops)
    for op in ops or ():
        for shapes in op["shapes"] or ():
            shapes["inputs"] = _decoded(shapes["inputs"])
    report = {
        "schema": SCHEMA,
        "recorder": run.recorder,
        "complete": run.complete,
        "stage": run.stage,
        "verdict": run.verdict,
        "budget": run.budget and _budget(run.budget),
        "steps": asdict(run.summary),
        "generation": (found := run.results[GENERATION]) and asdict(found),
        "phases": as_rows(run.phases.sort("total_ms", descending=True, maintain_order=True)),
        "memory": memory_json(run.memory),
        "host_memory": host_memory_json(run.memory),
        "out_of_memory_advice": advice(run),
        "device": device_json(run.device),
        "lines": as_rows(run.lines),
        "modules": as_rows(run.modules),
        "ops": ops,
        "roofline": roofline_json(run.roofline, as_rows),
        "collectives": as_rows(run.collectives),
        "regions": as_rows(run.regions),
        "kernels": as_rows(run.kernels)
        or (None if "device-not-captured" in run.warnings["id"] else []),
        "ranks": as_rows(run.ranks),
        "stalls": as_rows(run.stalls),
        "findings": as_rows(run.findings),
        "saving_together_ms": run.saving_together_ms,
        "what_if": run.asked and _what_if(run.asked),
        "warnings": as_rows(run.warnings),
    }
    if step:
        report["step"] = {**vars(step), "sampled_lines": as_rows(step.sampled_lines)}
    if by:
        report["groups"] = as_rows(group(run, by))
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"


def _budget(budget: Budget) -> dict[str, Any]:
    tables = ("parts", "lines", "steady_lines", "resident")
    return {
        "total_ms": round(budget.total_ms, _DECIMALS),
        "steady_ms": round(budget.steady_ms, _DECIMALS),
        **{name: as_rows(getattr(budget, name)) for name in tables},
        "long_steps": as_rows(longest_steps(budget).drop("stretch")),
    }


def _what_if(asked: WhatIf) -> dict[str, Any]:
    changes = [asdict(change) for change in asked.changes]
    return {**vars(asked), "changes": changes, "lines": as_rows(asked.lines)}


def as_rows(frame: pl.DataFrame | None) -> list[dict[str, Any]] | None:
    if frame is None:
        return None
    columns = (
        _rounded(pl.col(name), name, kind).alias(name) for name, kind in frame.schema.items()
    )
    return frame.select(columns).to_dicts()


def _rounded(column: pl.Expr, name: str, kind: pl.DataType) -> pl.Expr:
    if isinstance(kind, pl.List) and isinstance(kind.inner, pl.Struct):
        floats = [field.name for field in kind.inner.fields if field.dtype == pl.Float64]
        fields = (_rounded(pl.field(key), key, pl.Float64()) for key in floats)
        return column.list.eval(pl.element().struct.with_fields(*fields)) if floats else column
    if kind != pl.Float64:
        return column
    # A rate is so large that the order of adding shows before the decimal point.
    return (column.round_sig_figs(10) if name.endswith("_per_s") else column).round(_DECIMALS)


def _decoded(shapes: str) -> Any:
    try:
        return json.loads(shapes)
    except (ValueError, RecursionError):
        return shapes
