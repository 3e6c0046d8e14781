"""`Run.ops`: costs by operator, split by calling line and by input shapes."""

import polars as pl

from torchblame.analysis.time.sums import PLACE, attach, by_cost, sum_costs

_FIGURES = ("calls", "self_ms", "total_ms", "device_ms")
RATES = ("flops", "flops_per_s", "bytes", "bytes_per_s")


def find_operators(costs: pl.DataFrame) -> pl.DataFrame:
    """The main processes' operators, which are those that torch.profiler would list."""
    costs = costs.filter(pl.col("process") == "main").drop_nulls("op")
    ops = sum_operators(costs, ["op"]).filter(pl.col("calls") + pl.col("self_ms") > 0)
    lines = sum_operators(costs.drop_nulls("file"), ["op", *PLACE])
    # A compiled graph allocates on behalf of lines that did not call it.
    lines = lines.filter(pl.sum_horizontal("calls", "self_ms", "device_ms") > 0)
    ops = attach(ops, "lines", lines, ["op"], [*PLACE, *_FIGURES, "estimated_ms"])
    shapes = sum_operators(costs.drop_nulls("shapes"), ["op", "shapes"])
    fields: list[str | pl.Expr] = [
        pl.col("shapes").alias("inputs"),
        *_FIGURES,
        *RATES,
    ]
    ops = attach(ops, "shapes", shapes, ["op"], fields)
    return ops.select(
        pl.col("op").alias("name"),
        *_FIGURES,
        *RATES,
        pl.when(pl.lit(shapes.height > 0)).then("shapes").alias("shapes"),
        "lines",
    )


def sum_operators(costs: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Here `total_ms` includes nested operators, and `device_ms` is the operator's own kernels'."""
    device_ms = pl.col("device_ms") + pl.col("device_backward_ms")
    rows = sum_costs(costs, keys)
    seconds = pl.when(pl.col("timed_ms") > 0).then(pl.col("timed_ms") / 1e3)
    rows = rows.with_columns(
        flops_per_s=pl.col("timed_flops") / seconds, bytes_per_s=pl.col("timed_bytes") / seconds
    )
    return by_cost(rows.with_columns(total_ms="op_total_ms", device_ms=device_ms), "self_ms", keys)
