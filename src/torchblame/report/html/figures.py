"""Turns tables into the page's rows and columns, with no more digits than it shows."""

from typing import Any

import polars as pl

LONGEST_NAME = 400  # kernels' names run to thousands of characters

Row = dict[str, Any]


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")


def shortened(text: pl.Expr) -> pl.Expr:
    cut = text.str.head(LONGEST_NAME) + "…"
    return pl.when(text.str.len_chars() > LONGEST_NAME).then(cut).otherwise(text)


def brief(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(
        pl.col(pl.Float64).round_sig_figs(5),
        *(shortened(pl.col(name)) for name in ("name", "shapes") if name in table.columns),
    )


def rows(table: pl.DataFrame) -> list[Row]:
    return brief(table).to_dicts()


def columns(table: pl.DataFrame) -> Row:
    return table.to_dict(as_series=False)
