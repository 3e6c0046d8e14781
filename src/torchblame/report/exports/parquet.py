"""The report's tables as Parquet files, in one folder."""

from pathlib import Path

import polars as pl

from torchblame.analysis.memory import memory_json
from torchblame.analysis.memory.results import PARTS
from torchblame.analysis.run import Run
from torchblame.report.output import replacing


def write_parquet(run: Run, target: Path) -> None:
    for name, table in _tables(run).items():
        with replacing(target / f"{name}.parquet") as file:
            table.write_parquet(file)


def _tables(run: Run) -> dict[str, pl.DataFrame]:
    """Always the same files, so that a query needn't ask which there are."""
    summary = pl.select(
        recorder=pl.lit(run.recorder),
        complete=run.complete,
        stage=pl.lit(run.stage),
        seen=pl.lit(run.summary.seen, pl.Int64),
        recorded=pl.lit(run.summary.recorded, pl.Int64),
        median_ms=pl.lit(run.summary.median_ms, pl.Float64),
        recorded_ms=pl.lit(run.summary.recorded_ms, pl.Float64),
    )
    kernels = run.regions.clear() if run.kernels is None else run.kernels
    return {
        "summary": summary,
        "steps": run.steps,
        "phases": run.phases,
        "lines": run.lines,
        "modules": run.modules,
        "ops": run.ops,
        "regions": run.regions,
        "kernels": kernels.with_columns(pl.col("calls").cast(pl.Float64)),
        "memory": _memory(run),
        "ranks": run.ranks,
        "findings": run.findings,
        "warnings": run.warnings,
        "costs": run.costs,
        "stacks": _stacks(run),
    }


def _stacks(run: Run) -> pl.DataFrame:
    return run.stacks.select(
        stack=pl.int_range(pl.len()),
        parent=pl.when(pl.col("parent") >= 0).then("parent").cast(pl.Int64),
        file="frame_file",
        line=pl.col("frame_line").cast(pl.Int64),
        function="frame_function",
        root="root",
        path="path",
    )


def _memory(run: Run) -> pl.DataFrame:
    sizes = ["peak_bytes", "reserved_bytes", *(f"{part}_bytes" for part in PARTS)]
    rows = [
        {"device": name, **figures} for name, figures in (memory_json(run.memory) or {}).items()
    ]
    schema = {"device": pl.String, **dict.fromkeys(sizes, pl.Int64)}
    return pl.DataFrame([[row[key] for key in schema] for row in rows], schema, orient="row")
