"""Floating-point operations of matmuls, convolutions and fused attention, from input shapes.

A multiply-add is two operations. Biases, softmax and masks are left out, and causal attention
counts in full, as in `torch.utils.flop_counter`.
"""

import json
from collections.abc import Callable
from math import prod
from typing import Any

import polars as pl

Shapes = list[list[int]]
Formula = Callable[[Shapes, list[Any]], int]

_LARGEST = 2**56  # no real call comes near, and sums stay inside 64 bits


def _matmul(first: int) -> Formula:
    """The product of inputs `first` and `first + 1`: vectors, matrices or batches of them."""

    def count(shapes: Shapes, values: list[Any]) -> int:
        left, right = shapes[first], shapes[first + 1]
        inner, columns = right[-2:] if len(right) > 1 else (right[0], 1)
        if left[-1] != inner:
            raise ValueError
        return 2 * prod(left) * columns

    return count


def _convolution(shapes: Shapes, values: list[Any]) -> int:
    (batch, _, *extent), weight = shapes[0], shapes[1]
    stride, padding, dilation, transposed = values[3:7]
    if not isinstance(transposed, bool):
        raise ValueError
    # A weight is applied once at each position of the output or, if transposed, of the input.
    # Its second dimension is already divided by the number of groups.
    if not transposed:
        stride, padding, dilation = (
            option * len(extent) if len(option) == 1 else option
            for option in (stride, padding, dilation)
        )
        extent = [
            (size + 2 * pad - spread * (kernel - 1) - 1) // step + 1
            for size, kernel, step, pad, spread in zip(
                extent, weight[2:], stride, padding, dilation, strict=True
            )
        ]
    return 2 * batch * prod(extent) * prod(weight)


def _convolution_backward(shapes: Shapes, values: list[Any]) -> int:
    output, source, weight = shapes[:3]
    transposed, (for_input, for_weight, _) = values[7], values[10]
    if not isinstance(transposed, bool) or len(weight) < 3:
        raise ValueError
    batch, _, *extent = source if transposed else output
    return (bool(for_input) + bool(for_weight)) * 2 * batch * prod(extent) * prod(weight)


def _attention(first: int, by_key: int, by_value: int) -> Formula:
    """So many products over the keys' head size, and so many over the values'."""

    def count(shapes: Shapes, values: list[Any]) -> int:
        (batch, heads, queries, key_size), (_, _, keys, _), (_, _, _, value_size) = shapes[
            first : first + 3
        ]
        return 2 * batch * heads * queries * keys * (by_key * key_size + by_value * value_size)

    return count


_FUSED_ATTENTION = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]
_FAMILIES: dict[str, dict[str, Formula]] = {
    "matmul": {
        **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"], _matmul(0)),
        **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"], _matmul(1)),
        **dict.fromkeys(["addmm_", "baddbmm_", "addbmm_", "addmv_"], _matmul(1)),
    },
    "convolution": {
        # Traced TorchScript calls `_convolution` directly.
        **dict.fromkeys(["convolution", "_convolution"], _convolution),
        "convolution_backward": _convolution_backward,
    },
    "attention": {
        **dict.fromkeys(_FUSED_ATTENTION, _attention(0, by_key=1, by_value=1)),
        # Backward computes the scores again.
        **{f"{name}_backward": _attention(1, by_key=3, by_value=2) for name in _FUSED_ATTENTION},
    },
}
_FORMULAS = {f"aten::{op}": f for family in _FAMILIES.values() for op, f in family.items()}
_FAMILY_OF = {f"aten::{op}": name for name, family in _FAMILIES.items() for op in family}


def call_flops(name: str, shapes: str | None, values: str | None) -> int | None:
    """One call's count, from the JSON of its inputs; None where they don't determine it."""
    if name not in _FORMULAS or not shapes:
        return None
    try:
        flops = _FORMULAS[name](json.loads(shapes), json.loads(values or "[]"))
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        return None
    return flops if isinstance(flops, int) and 0 <= flops < _LARGEST else None


def op_flops(ops: pl.DataFrame, without_shapes: int | None = None) -> pl.Series:
    """The count of each row of `ops`, so that any sum of rows counts no work twice.

    `ops` has `thread`, `start_ns` and `dur_ns`, and `name`, `shapes` and `values` as text. Where
    operators with a formula nest, the outermost carries the count and the others are null.
    A call whose inputs were not recorded counts as `without_shapes`.
    """
    inputs = ["name", "shapes", "values"]
    calls = (
        ops.select("thread", "start_ns", "dur_ns", pl.col(inputs).cast(pl.String))
        .with_row_index("row")
        .filter(pl.col("name").is_in(list(_FORMULAS)))
    )
    distinct = calls.select(inputs).unique()
    counts = pl.Series("flops", [call_flops(*row) for row in distinct.iter_rows()], pl.Int64)
    counts = counts.set(distinct["shapes"].is_null(), without_shapes)
    start, end, flops = pl.col("start_ns"), pl.col("end_ns"), pl.col("flops")
    nests = (
        calls.join(distinct.with_columns(counts), on=inputs, nulls_equal=True)
        .with_columns(
            end_ns=start + pl.col("dur_ns"), family=pl.col("name").replace_strict(_FAMILY_OF)
        )
        .sort("thread", "start_ns", "end_ns", "row", descending=[False, False, True, False])
        .with_columns(outermost=(start >= end.cum_max().shift().over("thread")).fill_null(True))
        .with_columns(pl.when("outermost").then(pl.col("row", "family")).name.prefix("outer_"))
        .with_columns(pl.col("outer_row", "outer_family").forward_fill())
        # A convolution's or attention's own matmuls are in its formula already.
        .filter(pl.col("family") == pl.col("outer_family"))
        # Under vmap or a tensor subclass, only the innermost calls have the shapes really used.
        .filter(pl.col("outermost").shift(-1, fill_value=True) | (start.shift(-1) >= end))
        .group_by("outer_row")
        .agg(pl.when(flops.null_count() == 0).then(flops.sum()))
    )
    result = pl.repeat(None, ops.height, dtype=pl.Int64, eager=True).alias("flops")
    return result.scatter(nests["outer_row"], nests["flops"])
