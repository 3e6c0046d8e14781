"""Sums `Run.costs` by any of its keys."""

from collections.abc import Sequence

import polars as pl

from torchblame.analysis.time.costs import FIGURES, total

PLACE = ("file", "line", "function")
LINE = (*PLACE, "process", "thread")
MODULE = ("root", "path")
COUNTS = ("ops", "calls", "alloc_bytes", "peak_bytes", "growth_bytes", "flops", "bytes")


def sum_costs(costs: pl.DataFrame, keys: Sequence[str], ranks: int) -> pl.DataFrame:
    """All figures by `keys`, costliest first, with `max_ms` and `max_rank` of `total_ms`."""
    by_rank = costs.group_by("rank", *keys).agg(total(FIGURES)).sort("rank")
    summed = [figure for figure in FIGURES if figure != "peak_bytes"]
    several = pl.lit(ranks > 1)
    rows = by_rank.group_by(keys).agg(
        total(summed),
        pl.max("peak_bytes"),
        max_ms=pl.when(several).then(pl.max("total_ms") * ranks),
        max_rank=pl.when(several).then(pl.col("rank").get(pl.col("total_ms").arg_max())),
    )
    return by_cost(whole_counts(rows), "total_ms", keys)


def whole_counts(rows: pl.DataFrame) -> pl.DataFrame:
    """Means over ranks and over workers' batches leave fractions."""
    counts = pl.col([column for column in COUNTS if column in rows.columns])
    return rows.with_columns(counts.round().cast(pl.Int64, strict=False))


def by_cost(rows: pl.DataFrame, cost: str | pl.Expr, keys: Sequence[str]) -> pl.DataFrame:
    """Ties are broken by the keys, so that two reports of one recording are equal."""
    figure = (pl.col(cost) if isinstance(cost, str) else cost).round(6)
    return rows.sort(figure, *keys, descending=[True, *[False] * len(keys)], nulls_last=True)


def attach(
    rows: pl.DataFrame,
    name: str,
    parts: pl.DataFrame,
    keys: Sequence[str],
    fields: Sequence[str | pl.Expr],
) -> pl.DataFrame:
    """Give each row a list of the `parts` that share its keys, in their order."""
    lists = parts.group_by(keys, maintain_order=True).agg(pl.struct(fields).alias(name))
    joined = rows.join(lists, on=keys, how="left", nulls_equal=True, maintain_order="left")
    return joined.with_columns(pl.col(name).fill_null([]))
