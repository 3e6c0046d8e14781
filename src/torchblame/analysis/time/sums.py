"""Sums `Run.costs` by any of its keys."""

from collections.abc import Iterator, Sequence

import polars as pl

from torchblame.analysis.time.costs import FIGURES, total

PLACE = ("file", "line", "function")
LINE = (*PLACE, "process", "thread")
MODULE = ("root", "path")
COUNTS = ("ops", "calls", "alloc_bytes", "peak_bytes", "growth_bytes", "flops", "bytes")
RANKS_AT_ONCE = 32  # summing their costs takes several times the memory of the sums
SUMMED = [figure for figure in FIGURES if figure != "peak_bytes"]


def sum_costs(costs: pl.DataFrame, keys: Sequence[str], ranks: int) -> pl.DataFrame:
    """All figures by `keys`, costliest first, with `max_ms` and `max_rank` of `total_ms`."""
    if ranks == 1:
        rows = costs.group_by(keys).agg(total(SUMMED), total(["peak_bytes"]))
        rows = rows.with_columns(max_ms=pl.lit(None, pl.Float64), max_rank=pl.lit(None, pl.Int64))
    else:
        sums = [_of_ranks(some, keys, ranks) for some in _some_ranks_at_once(costs)]
        rows = _over_ranks(pl.concat(sums), keys) if len(sums) > 1 else sums[0]
    return by_cost(whole_counts(rows), "total_ms", keys)


def _some_ranks_at_once(costs: pl.DataFrame) -> Iterator[pl.DataFrame]:
    batch = costs["rank"] // RANKS_AT_ONCE
    if batch.n_unique() < 2:
        yield costs
    else:
        yield from (costs.filter(batch == number) for number in batch.unique().sort())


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
