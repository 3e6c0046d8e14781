"""Makes sums by shape whole where only some of the recorded steps have shapes."""

from collections.abc import Sequence

import polars as pl

from torchblame.store.schema import NONE

_COUNTED = ("flops", "flop_ns")


def with_all_shapes(costs: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Share an operator's costs without shapes among the shapes that it had at the same place.

    `keys` include `name` and `shapes`, and the other columns are sums. A row without shapes has
    `flops` of 0 if there is a formula for it. Counts grow with the calls, and their time alike, so
    that a rate is still that of the calls with shapes. An operator that somewhere never had shapes
    has no count anywhere, since the rest would pass for its whole.
    """
    place = [key for key in keys if key != "shapes"]
    has_shapes = pl.col("shapes") != NONE
    shaped = costs.filter(has_shapes)
    bare = costs.filter(~has_shapes)
    unknown = bare.join(shaped, on=place, how="anti")
    figures = [column for column in costs.columns if column not in (*keys, *_COUNTED)]

    def share(column: str, otherwise: pl.Expr) -> pl.Expr:
        whole = pl.col(column).sum().over(place)
        return pl.when(whole > 0).then(pl.col(column).fill_null(0) / whole).otherwise(otherwise)

    def with_bare(column: str) -> pl.Expr:
        extra = pl.col(f"{column}_bare") * share(column, share("calls", 1 / pl.len().over(place)))
        return pl.coalesce(pl.col(column) + extra, column, extra)

    calls = pl.col("calls").sum().over(place)
    growth = pl.when(calls > 0).then(pl.col("calls_bare") / calls).fill_null(0)
    shaped = shaped.join(bare.drop("shapes"), on=place, how="left", suffix="_bare").select(
        *keys, *map(with_bare, figures), pl.col(_COUNTED) * (1 + growth)
    )
    uncounted = unknown.filter(pl.col("flops").is_not_null())["name"]
    whole = pl.concat([shaped, unknown], how="diagonal_relaxed")
    return whole.with_columns(
        pl.when(~pl.col("name").is_in(uncounted.implode())).then(pl.col(_COUNTED))
    )
