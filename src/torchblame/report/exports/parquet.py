"""The report's tables as Parquet files, in one folder."""

from pathlib import Path

import polars as pl

from torchblame.analysis.memory import memory_json
from torchblame.analysis.memory.results import PARTS
from torchblame.analysis.model.run import Run
from torchblame.report.output import replacing

_COST = "op_ms backward_ms recompute_ms python_ms total_ms device_ms device_backward_ms ops"
_MEMORY = "alloc_bytes peak_bytes growth_bytes"
# The promised columns. The frames behind them have more, which may change.
_OF_RUN = {
    "steps": "rank step start_ms total_ms warmup recorded",
    "phases": "name total_ms device_ms",
    "lines": f"file line function source process thread {_COST} inclusive_ms estimated_ms "
    "critical_ms "
    f"{_MEMORY} max_ms max_rank modules callers",
    "modules": "root path class calls forward_ms backward_ms device_ms critical_ms peak_bytes "
    "max_ms max_rank",
    "ops": "name calls self_ms total_ms device_ms flops bytes shapes lines",
    "regions": "name calls total_ms",
    "ranks": "rank median_ms wait_ms device_busy_ms comm_ms comm_overlap_ms",
    "findings": "id file line module rank saving_ms saving_bytes message",
    "warnings": "id message",
    "costs": "rank process thread stack file line function root path phase op shapes "
    f"{_COST} calls self_ms flops bytes {_MEMORY}",
}
_SIZES = ["peak_bytes", "reserved_bytes", *(f"{part}_bytes" for part in PARTS)]
# Every file that is written, by its stem.
COLUMNS = {
    "summary": ["recorder", "complete", "stage", "seen", "recorded", "median_ms", "recorded_ms"],
    **{name: columns.split() for name, columns in _OF_RUN.items()},
    "kernels": ["name", "calls", "total_ms"],
    "memory": ["device", *_SIZES],
    "stacks": ["stack", "parent", "file", "line", "function", "root", "path"],
}


def write_parquet(run: Run, target: Path) -> None:
    for name, table in _tables(run).items():
        with replacing(target / f"{name}.parquet") as file:
            table.select(COLUMNS[name]).write_parquet(file)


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
        **{name: getattr(run, name) for name in _OF_RUN},
        "costs": pl.concat(run.rank_costs),
        "kernels": kernels.select("name", pl.col("calls").cast(pl.Float64), "total_ms"),
        "memory": _memory(run),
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
    rows = [
        {"device": name, **figures} for name, figures in (memory_json(run.memory) or {}).items()
    ]
    schema = {"device": pl.String, **dict.fromkeys(_SIZES, pl.Int64)}
    return pl.DataFrame([[row[key] for key in schema] for row in rows], schema, orient="row")
