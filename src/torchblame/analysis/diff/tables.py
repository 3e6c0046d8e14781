"""The changes in lines, phases, modules, kernels and memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from torchblame.analysis.budget.results import Budget
from torchblame.analysis.diff.matching import Side, match_lines
from torchblame.analysis.diff.noise import (
    FEWEST_STEPS,
    ROW_BAR,
    margin,
    mean_error,
    weighted_estimate,
)
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.lines import source_of

# Steady steps have almost no spread, yet two runs still differ by this much.
_LEAST_SHARE_OF_STEP, _LEAST_SHARE_OF_ROW = 0.01, 0.05
_LINE = ["file", "line", "process"]
_LINE_COLUMNS = [
    *("file", "line", "function", "source", "process", "status"),
    *("before_file", "before_line", "before_source"),
]
_FIGURES = ["before_ms", "after_ms", "delta_ms", "significant"]


def line_changes(before: Run, after: Run, on_device: bool, load: float) -> pl.DataFrame:
    rows = _matched(before, after, _lines(before, on_device), _lines(after, on_device))
    changes = _judged(rows, before, _LINE_COLUMNS, 0 if on_device else load)
    return changes.with_columns(whole_run=False)


def with_whole_run(lines: pl.DataFrame, before: Run, after: Run, load: float) -> pl.DataFrame:
    """A line that changed mostly outside the recorded steps gets the budget's figures."""
    if not (before.budget and after.budget):
        return lines
    rows = _matched(before, after, _sampled(before.budget), _sampled(after.budget))
    sampled = _judged(rows, before, _LINE_COLUMNS, load).filter("significant").drop_nulls("file")
    keys = [*_LINE, "status"]
    in_steps = lines.select(*keys, in_steps="delta_ms")
    sampled = sampled.join(in_steps, on=keys, how="left", nulls_equal=True)
    sampled = sampled.filter(pl.col("in_steps").fill_null(0) / pl.col("delta_ms") < 0.5)
    lines = lines.join(sampled, on=keys, how="anti", nulls_equal=True)
    both = pl.concat(
        [lines, sampled.drop("in_steps").with_columns(whole_run=True)], how="vertical_relaxed"
    )
    return _largest_first(both, _LINE_COLUMNS)


def _sampled(budget: Budget) -> pl.DataFrame:
    """As `_lines`, from all time after warm-up."""
    steps, error = max(budget.steady_steps, 1), pl.col("error_ms")
    lines = budget.steady_lines.drop_nulls("file").group_by("file", pl.col("line").cast(pl.Int64))
    sums = lines.agg(
        pl.first("function"), ms=pl.sum("total_ms") / steps, error=(error**2).sum().sqrt() / steps
    )
    return sums.with_columns(process=pl.lit("main"), label=pl.lit(None, pl.String))


def _matched(before: Run, after: Run, old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Each line of `old` beside its like in `new`, with its source and status."""
    pairs = match_lines(_side(old, before), _side(new, after))
    schema = {
        "before_file": pl.String,
        "before_line": pl.Int64,
        "file": pl.String,
        "line": pl.Int64,
    }
    places = pl.DataFrame([(*was, *now) for was, now in pairs.items()], schema, orient="row")
    old = old.rename({"file": "before_file", "line": "before_line"})
    old = old.join(places, on=["before_file", "before_line"], how="left")
    gone = old.filter(pl.col("file").is_null(), pl.col("before_file").is_not_null())
    kept = old.join(gone, on=["before_file", "before_line"], how="anti")

    # Time with no line is told apart by its label, such as "(compiling)".
    keys = [*_LINE, "label"]
    rows = _beside(kept.drop("before_file", "before_line"), new, keys)
    rows = rows.join(places, on=["file", "line"], how="left")
    rows = rows.with_columns(
        source_of(rows, after.sources),
        before_source=_source_before(rows, before),
        function=pl.coalesce("function_after", "function"),
    )
    status = (
        pl.when(pl.col("before_file").is_null() & pl.col("file").is_not_null())
        .then(pl.lit("added"))
        .when(pl.col("source") != pl.col("before_source"))
        .then(pl.lit("edited"))
    )
    gone = gone.with_columns(
        file="before_file",
        line="before_line",
        source=_source_before(gone, before),
        before_source=_source_before(gone, before),
        status=pl.lit("removed"),
    )
    return pl.concat([rows.with_columns(status=status), gone], how="diagonal")


def phase_changes(before: Run, after: Run, load: float) -> pl.DataFrame:
    old, new = (
        _per_step(run, run.phases.select("name", ms="total_ms"), run.step_phases, "total_ms")
        for run in (before, after)
    )
    return _judged(_beside(old, new, ["name"]), before, ["name"], load)


def module_changes(before: Run, after: Run, on_device: bool, load: float) -> pl.DataFrame:
    ms = pl.col("device_ms") if on_device else pl.col("forward_ms") + pl.col("backward_ms")
    old, new = (
        _means(run, run.modules.select("root", "path", "class", ms=ms), on_device)
        for run in (before, after)
    )
    rows = _beside(old, new, ["root", "path"]).with_columns(
        pl.coalesce("class_after", "class").alias("class"),
        status=_presence().when(pl.col("class") != pl.col("class_after")).then(pl.lit("edited")),
    )
    return _judged(rows, before, ["root", "path", "class", "status"], 0 if on_device else load)


def kernel_changes(before: Run, after: Run) -> pl.DataFrame | None:
    if before.kernels is None or after.kernels is None:
        return None
    old = _means(before, before.kernels.select("name", ms="total_ms"), on_device=True)
    new = _means(after, after.kernels.select("name", ms="total_ms"), on_device=True)
    rows = _beside(old, new, ["name"]).with_columns(status=_presence())
    return _judged(rows, before, ["name", "status"], load=0)


def memory_changes(before: Run, after: Run) -> pl.DataFrame:
    old, new = (
        {name: d.peak_bytes for name, d in run.memory.devices.items()} if run.memory else {}
        for run in (before, after)
    )
    rows = pl.DataFrame(
        [(name, old.get(name), new.get(name)) for name in sorted({*old, *new})],
        {"device": pl.String, "before_bytes": pl.Int64, "after_bytes": pl.Int64},
        orient="row",
    )
    rows = rows.filter(pl.coalesce("before_bytes", "after_bytes").is_not_null())
    return rows.with_columns(delta_bytes=pl.col("after_bytes") - pl.col("before_bytes"))


def _lines(run: Run, on_device: bool) -> pl.DataFrame:
    """Threads are summed, since their names change from run to run."""
    ms = pl.col("device_ms") + pl.col("device_backward_ms") if on_device else pl.col("total_ms")
    label = pl.when(pl.col("file").is_null()).then("function").alias("label")
    line = pl.col("line").cast(pl.Int64)
    lines = run.lines.with_columns(line, label, ms=ms).group_by(*_LINE, "label")
    sums = lines.agg(pl.first("function"), pl.sum("ms")).filter(pl.col("ms") > 0)
    by_step = run.step_lines.with_columns(line, label)
    return _per_step(run, sums, by_step, "device_ms" if on_device else "total_ms")


def _side(lines: pl.DataFrame, run: Run) -> Side:
    files: dict[str, dict[int, str]] = {}
    for file, line, function in lines.drop_nulls("file")["file", "line", "function"].iter_rows():
        files.setdefault(file, {})[line] = function
    return Side(files, run.sources)


def _source_before(rows: pl.DataFrame, before: Run) -> pl.Series:
    return source_of(rows.select(file="before_file", line="before_line"), before.sources)


def _per_step(run: Run, sums: pl.DataFrame, by_step: pl.DataFrame, column: str) -> pl.DataFrame:
    """`sums` with `ms` per step and its `error`. A worker's line has only a mean."""
    keys = [key for key in sums.columns if key not in ("ms", "function")]
    recorded = run.steps.filter("recorded").group_by("step").agg(pl.mean("weight")).sort("step")
    steps, weights = recorded["step"], recorded["weight"].to_numpy()
    found: dict[tuple[Any, ...], Any] = {}
    if len(steps) >= FEWEST_STEPS:
        rows = by_step.filter(pl.col("step").is_in(steps.implode()))
        for *key, when, ms in rows.group_by(keys).agg("step", pl.col(column).fill_null(0)).rows():
            places = np.searchsorted(steps.to_numpy(), when)
            times = np.bincount(places, ms, len(steps)).astype(np.float64)
            found[tuple(key)] = weighted_estimate(times, weights)
    figures = [
        tuple(found.get(tuple(key), (ms / run.summary.divisor, None)))
        for *key, ms in sums.select(*keys, "ms").rows()
    ]
    schema = {"ms": pl.Float64, "error": pl.Float64}
    return sums.with_columns(pl.DataFrame(figures, schema, orient="row"))


def _means(run: Run, sums: pl.DataFrame, on_device: bool) -> pl.DataFrame:
    """These aren't kept by step, so each gets its part of the whole step's spread."""
    column = "device_ms" if on_device else "total_ms"
    steps = run.step_lines.group_by("step").agg(pl.sum(column))[column].to_numpy()
    ms, error = pl.col("ms").fill_null(0) / run.summary.divisor, mean_error(steps)
    if error is None or not steps.any():
        return sums.with_columns(ms, error=pl.lit(None, pl.Float64))
    return sums.with_columns(ms, error=error * (ms / steps.mean()).sqrt())


def _beside(old: pl.DataFrame, new: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    return old.join(new, on=keys, how="full", coalesce=True, nulls_equal=True, suffix="_after")


def _presence() -> Any:
    added = pl.when(pl.col("ms").is_null()).then(pl.lit("added"))
    return added.when(pl.col("ms_after").is_null()).then(pl.lit("removed"))


def _judged(rows: pl.DataFrame, before: Run, named: Sequence[str], load: float) -> pl.DataFrame:
    """`rows` have BEFORE's `ms` and `error`, and `ms_after` and `error_after`.

    A row must stand out both from BEFORE and from what `Pace.load` alone would make of it.
    """
    errors = rows.select(
        pl.when(pl.col(f"ms{side}").is_null()).then(0).otherwise(f"error{side}").alias(f"e{side}")
        for side in ("", "_after")
    )
    by_chance = pl.lit(
        pl.Series([margin(old, new, ROW_BAR) for old, new in errors.rows()], dtype=pl.Float64)
    )
    old, new = pl.col("ms").fill_null(0), pl.col("ms_after").fill_null(0)
    step_ms = before.summary.recorded_ms / before.summary.divisor
    least = (_LEAST_SHARE_OF_ROW * old).clip(_LEAST_SHARE_OF_STEP * step_ms)
    loaded = old * (1 + load)
    size = (new - new.clip(pl.min_horizontal(old, loaded), pl.max_horizontal(old, loaded))).abs()
    rows = rows.with_columns(
        before_ms=old,
        after_ms=new,
        delta_ms=new - old,
        significant=(size > least) & (size > by_chance),
    )
    return _largest_first(rows.select(*named, *_FIGURES), named)


def _largest_first(rows: pl.DataFrame, named: Sequence[str]) -> pl.DataFrame:
    order = [pl.col("delta_ms").abs().round(6), pl.col("after_ms").round(6), *named]
    return rows.sort(order, descending=[True, True, *[False] * len(named)], nulls_last=True)
