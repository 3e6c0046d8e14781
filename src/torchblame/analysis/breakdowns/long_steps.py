"""The steps that took much longer than their neighbours."""

import polars as pl

from torchblame.analysis.budget.results import Budget


def longest_steps(budget: Budget) -> pl.DataFrame:
    """`Budget.long_steps`, longest first, with the top `file` and `line`, and its `line_ms`."""
    keys = ["rank", "stretch"]
    lines = budget.stretch_lines.drop_nulls("file").sort(-pl.col("total_ms"), "file", "line")
    top = lines.unique(keys, keep="first").select(*keys, "file", "line", line_ms="total_ms")
    return budget.long_steps.join(top, on=keys, how="left").sort(-pl.col("total_ms"), *keys)
