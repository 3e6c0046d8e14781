"""Joins the processes' budgets."""

from collections import Counter

import polars as pl

from torchblame.analysis.budget.reduce import ProcessBudget
from torchblame.analysis.budget.results import (
    BETWEEN,
    EXIT,
    OWN_WORK,
    START_UP,
    STEPLESS,
    UNFINISHED,
    Budget,
)
from torchblame.analysis.model.analysis import Job
from torchblame.analysis.time.sums import PLACE
from torchblame.store.schema.pulse import StretchKind

# Stages come between 0 and 1.
_ORDER = {START_UP: -1.0, BETWEEN: 1.0, STEPLESS: 2.0, UNFINISHED: 3.0, EXIT: 4.0, OWN_WORK: 5.0}
_KINDS = {
    StretchKind.USUAL: "usual",
    StretchKind.OBSERVED: "observed",
    StretchKind.WARMUP: "observed",  # of another stage than the reported one
    StretchKind.LONG: "long",
    StretchKind.BETWEEN: "between",
}
_ROUGH_FROM = 0.05  # of a figure, at two standard errors
_SPLIT_ERROR = 0.1  # how far one step's division of backward is from another's


def merge_budgets(job: Job, details: list[ProcessBudget | None]) -> Budget | None:
    found = [(p.rank, budget) for p, budget in zip(job.processes, details, strict=True) if budget]
    if not found:
        return None
    ranks = len({rank for rank, _ in found})
    stretches, stretch_lines, resident = _by_rank(found)
    lines = pl.concat(budget.lines for _, budget in found)
    recorded_steps = sum(budget.recorded_steps for _, budget in found)

    def line_table(rows: pl.DataFrame, *keys: str) -> pl.DataFrame:
        return _line_table(rows, keys, ranks, recorded_steps)

    first_seen = stretches.sort("start_ns")["part"].unique(maintain_order=True)
    order = {name: index / len(first_seen) for index, name in enumerate(first_seen)} | _ORDER
    parts = lines.group_by(name="part").agg(total_ms=pl.sum("total_ns") / 1e6 / ranks)
    parts = parts.sort(pl.col("name").replace_strict(order, return_dtype=pl.Float64))
    steady = stretches.filter("steady").sort("rank", "stretch")
    numbers = ["rank", "stretch", "stage"]
    return Budget(
        total_ms=float(parts["total_ms"].sum()),
        parts=parts,
        lines=line_table(lines),
        part_lines=line_table(lines, "part"),
        steady_ms=float(steady["total_ns"].sum()) / 1e6 / ranks,
        steady_steps=float(steady.filter(stage=job.processes[0].stage)["steps"].sum()) / ranks,
        steady_lines=line_table(lines.filter("steady")),
        stretches=steady.select(
            *numbers,
            pl.col("kind").replace_strict(_KINDS, return_dtype=pl.String),
            "first_step",
            "last_step",
            "steps",
            *map(_in_ms, ("start", "total")),
        ),
        stretch_lines=stretch_lines.select(
            "rank", "stretch", *PLACE, _in_ms("total"), error_ms=pl.col("variance").sqrt() / 1e6
        ).sort("rank", "stretch", -pl.col("total_ms"), *PLACE),
        long_steps=steady.drop_nulls("usual_ns").select(
            *numbers, pl.col("first_step").alias("step"), *map(_in_ms, ("total", "usual"))
        ),
        resident=resident.select(
            "rank",
            _in_ms("time"),
            pl.col("bytes").alias("resident_bytes"),
            "highest_bytes",
            "workers",
            "workers_bytes",
        ),
        sources={file: text for _, budget in found for file, text in budget.sources.items()},
        from_launch=bool((stretches["kind"] == StretchKind.SET_UP).any()),
    )


def _in_ms(name: str) -> pl.Expr:
    return (pl.col(f"{name}_ns") / 1e6).alias(f"{name}_ms")


def _by_rank(found: list[tuple[int, ProcessBudget]]) -> tuple[pl.DataFrame, ...]:
    """Each rank's stretches are numbered in time order, on through its restarts."""
    counted: Counter[int] = Counter()
    tables = []
    for rank, budget in found:
        number = budget.stretches["start_ns"].rank("ordinal").cast(pl.Int64) - 1 + counted[rank]
        counted[rank] += len(number)
        own = (
            budget.stretches.with_columns(stretch=number),
            budget.stretch_lines.with_columns(
                stretch=number.gather(budget.stretch_lines["stretch"])
            ),
            budget.resident,
        )
        tables.append([table.with_columns(rank=pl.lit(rank, pl.Int64)) for table in own])
    return tuple(pl.concat(alike) for alike in zip(*tables, strict=True))


def _line_table(
    rows: pl.DataFrame, keys: tuple[str, ...], ranks: int, recorded_steps: int
) -> pl.DataFrame:
    in_parts = rows.group_by("part", *PLACE).agg(
        pl.max("source"), pl.sum("total_ns", "backward_ns", "variance")
    )
    lines = in_parts.group_by(*keys, *PLACE).agg(
        pl.max("source"),
        pl.sum("total_ns", "backward_ns", "variance"),
        main_part=pl.col("part").sort_by("total_ns").last(),
    )
    split_variance = (_SPLIT_ERROR * pl.col("backward_ns")) ** 2 / recorded_steps
    error_ns = (pl.col("variance") + split_variance).sqrt()
    return lines.select(
        *PLACE,
        "source",
        _in_ms("total") / ranks,
        _in_ms("backward") / ranks,
        error_ms=error_ns / 1e6 / ranks,
        rough=2 * error_ns > _ROUGH_FROM * pl.col("total_ns"),
        part="main_part",
    ).sort(-pl.col("total_ms"), *PLACE, "part")
