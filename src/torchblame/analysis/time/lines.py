"""`Run.lines`: every cost on the line that is blamed for it."""

import numpy as np
import polars as pl

from torchblame.analysis.model.packed import RankCosts
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.time.costs import DEVICE, FIGURES, MEMORY, TIMES
from torchblame.analysis.time.sums import (
    LINE,
    MODULE,
    PLACE,
    attach,
    by_cost,
    sum_costs,
    sum_rank_costs,
)
from torchblame.analysis.time.tree import ancestors

_SPLIT = ("total_ms", "op_ms", "backward_ms", "python_ms", *DEVICE)


def find_lines(
    costs: pl.DataFrame,
    rank_costs: RankCosts,
    stacks: pl.DataFrame,
    classes: pl.DataFrame,
    sources: dict[str, str],
    ranks: int,
) -> pl.DataFrame:
    inclusive = _inclusive(costs, stacks)
    keys = [*LINE, "loop"]
    parts = (pl.concat([part, _callers(part, inclusive)], how="diagonal") for part in rank_costs)
    lines = sum_rank_costs(parts, keys, ranks)
    lines = lines.join(inclusive, on=keys, how="left", nulls_equal=True).with_columns(
        pl.col("inclusive_ms").fill_null(pl.col("total_ms"))
    )
    lines = by_cost(by_cost(lines, "inclusive_ms", keys).with_row_index("tie"), "total_ms", ["tie"])

    in_modules = sum_costs(costs.drop_nulls("root"), [*keys, *MODULE]).filter(_has_time())
    in_modules = in_modules.join(classes, on=MODULE, how="left", maintain_order="left")
    lines = attach(lines, "modules", in_modules, keys, [*MODULE, "class", *_SPLIT])
    lines = attach(lines, "callers", _by_caller(costs, stacks), keys, _caller_fields())
    return lines.select(
        *PLACE,
        source_of(lines, sources),
        "process",
        "thread",
        "loop",
        *TIMES,
        "inclusive_ms",
        "estimated_ms",
        *DEVICE,
        "ops",
        *MEMORY,
        "max_ms",
        "max_rank",
        "modules",
        "callers",
    )


def source_of(rows: pl.DataFrame, sources: dict[str, str]) -> pl.Series:
    """The text of each row's line; null where the file wasn't kept."""
    # Not `splitlines`, which also breaks at form feeds and so disagrees with Python's numbering.
    files = {file: (sources.get(file) or "").split("\n") for file in rows["file"].unique()}
    texts = [
        files[file][line - 1].strip()
        if sources.get(file) and 0 < line <= len(files[file])
        else None
        for file, line in rows.select("file", "line").iter_rows()
    ]
    return pl.Series("source", texts, pl.String)


def _has_time() -> pl.Expr:
    return pl.sum_horizontal("total_ms", *DEVICE) > 0


def _inclusive(costs: pl.DataFrame, stacks: pl.DataFrame) -> pl.DataFrame:
    """Each line's time with that of its callees, counted once under recursion."""
    is_blamed = stacks["blamed"].to_numpy() == np.arange(len(stacks))
    pairs = ancestors(stacks, costs["stack"], is_blamed & _is_listed(costs, stacks))
    on_path = gather(stacks.select(PLACE), pairs["above"]).with_columns(pairs["stack"]).unique()
    threads = ["process", "thread", "loop"]
    return (
        costs.group_by("stack", *threads)
        .agg(pl.sum("total_ms"))
        .join(on_path, on="stack")
        .group_by(*PLACE, *threads)
        .agg(inclusive_ms=pl.sum("total_ms"))
    )


def _is_listed(costs: pl.DataFrame, stacks: pl.DataFrame) -> np.ndarray:
    """Lines that are blamed for something, or that call one which is."""
    blamed = gather(stacks.select("blamed"), costs["stack"].unique())["blamed"].drop_nulls()
    places = pl.concat([blamed, stacks["caller"]]).unique()
    listed = gather(stacks.select(PLACE), places).unique().with_columns(listed=True)
    found = stacks.join(listed, on=PLACE, how="left", maintain_order="left")
    return found["listed"].fill_null(False).to_numpy()


def _callers(costs: pl.DataFrame, inclusive: pl.DataFrame) -> pl.DataFrame:
    """Rows of zeros, so that lines which only call others are listed too."""
    threads = ["process", "thread", "loop"]
    zeros = costs.group_by(threads).agg(pl.min("rank"), pl.col(FIGURES).max().abs() * 0)
    return inclusive.filter(pl.col("inclusive_ms") > 0).drop("inclusive_ms").join(zeros, on=threads)


def _caller_fields() -> list[str | pl.Expr]:
    return [*(pl.col(f"caller_{column}").alias(column) for column in PLACE), *_SPLIT]


def _by_caller(costs: pl.DataFrame, stacks: pl.DataFrame) -> pl.DataFrame:
    caller = gather(stacks.select("caller"), costs["stack"])["caller"]
    places = gather(stacks.select(pl.col(PLACE).name.prefix("caller_")), caller)
    called = costs.with_columns(places).drop_nulls("caller_file")
    return sum_costs(called, [*LINE, "loop", *places.columns]).filter(_has_time())
