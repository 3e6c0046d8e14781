"""Sums `Run.costs` by any of its keys."""

from collections.abc import Iterable, Sequence

import polars as pl

from torchblame.analysis.time.costs import FIGURES, total

PLACE = ("file", "line", "function")
LINE = (*PLACE, "process", "thread")
MODULE = ("root", "path")
COUNTS = ("ops", "calls", "alloc_bytes", "peak_bytes", "growth_bytes", "flops", "bytes")
SUMMED = [figure for figure in FIGURES if figure != "peak_bytes"]


def sum_costs(costs: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """The figures of `Run.costs` by `keys`, costliest first."""
    return by_cost(whole_counts(costs.group_by(keys).agg(total(SUMMED))), "total_ms", keys)


def sum_rank_costs(parts: Iterable[pl.DataFrame], keys: Sequence[str], ranks: int) -> pl.DataFrame:
    """The same of `Run.rank_costs`, with `peak_bytes`, and the slowest rank and its `max_ms`."""
    if ranks == 1:
        rows = pl.concat(parts, how="diagonal_relaxed").group_by(keys).agg(total(FIGURES))
        rows = rows.with_columns(max_ms=pl.lit(None, pl.Float64), max_rank=pl.lit(None, pl.Int64))
    else:
        sums = [_of_ranks(part, keys, ranks) for part in parts]
        rows = _over_ranks(pl.concat(sums, how="vertical_relaxed"), keys)
    return by_cost(whole_counts(rows), "total_ms", keys)


def _of_ranks(costs: pl.DataFrame, keys: Sequence[str], ranks: int) -> pl.DataFrame:
    by_rank = costs.group_by("rank", *keys).agg(total(FIGURES)).sort("rank")
    by_rank = by_rank.with_columns(max_ms=pl.col("total_ms") * ranks, max_rank="rank")
    return _over_ranks(by_rank, keys)


def _over_ranks(rows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    slowest = pl.col("max_rank").get(pl.col("max_ms").arg_max())
    return rows.group_by(keys).agg(total(SUMMED), pl.max("peak_bytes", "max_ms"), slowest)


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
