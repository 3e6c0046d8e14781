"""Makes sums by shape whole where only some of the recorded steps have shapes."""

from collections.abc import Sequence

import polars as pl

from torchblame.analysis.model.stages import WORK_CHARGES
from torchblame.store.schema import NONE


def with_all_shapes(costs: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Share an operator's costs without shapes among the shapes that it had at the same place.

    `keys` include `name` and `shapes`, and the other columns are sums.
    `WORK_CHARGES` are whole already.
    """
    place = [key for key in keys if key != "shapes"]
    has_shapes = pl.col("shapes") != NONE
    shaped = costs.filter(has_shapes)
    bare = costs.filter(~has_shapes)
    unknown = bare.join(shaped, on=place, how="anti")
    if unknown.height == bare.height:
        return costs
    kept = [column for column in costs.columns if column in (*keys, *WORK_CHARGES)]
    figures = [column for column in costs.columns if column not in kept]

    def share(column: str, otherwise: pl.Expr) -> pl.Expr:
        whole = pl.col(column).sum().over(place)
        return pl.when(whole > 0).then(pl.col(column).fill_null(0) / whole).otherwise(otherwise)

    def with_bare(column: str) -> pl.Expr:
        extra = pl.col(f"{column}_bare") * share(column, share("calls", 1 / pl.len().over(place)))
        return pl.coalesce(pl.col(column) + extra, column, extra)

    shaped = shaped.join(bare.drop("shapes"), on=place, how="left", suffix="_bare").select(
        *kept, *map(with_bare, figures)
    )
    return pl.concat([shaped, unknown], how="diagonal_relaxed")
