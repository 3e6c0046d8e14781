"""Operators that pass over their data: elementwise ones, reductions, norms and copies.

Each input is read once and each result written once. An elementwise function or a reduction counts
as one operation for each element, whatever it is.
"""

from itertools import zip_longest
from math import nan, prod

from torchblame.analysis.roofline.formulas.call import Call, Formula, Work, width_of
from torchblame.store.dtypes import ELEMENT_BYTES

_INDEX = ELEMENT_BYTES["int64"]


def _broadcast(shapes: list[list[int]]) -> int:
    aligned = zip_longest(*map(reversed, shapes), fillvalue=1)
    sizes = [set(dimension) - {1} or {1} for dimension in aligned]
    return prod(size for [size] in sizes)


def _promoted(call: Call, operands: list[int]) -> str:
    dtypes = [call.dtype(index) for index in operands]
    return max(dtypes, key=lambda d: ("complex" in d, "float" in d, ELEMENT_BYTES.get(d, 0)))


def _elementwise(arity: int, result_width: int = 0, in_place: bool = False) -> Formula:
    """Of the first `arity` inputs. A tensor after them is where the result goes."""

    def count(call: Call) -> Work:
        # A Python number may arrive as a tensor with no dimensions.
        operands = [index for index, shape in enumerate(call.shapes[:arity]) if shape] or [0]
        elements = _broadcast([call.shapes[index] for index in operands])
        dtype = call.dtype(0) if in_place else _promoted(call, operands)
        width = result_width if result_width and not in_place else width_of(dtype)
        return Work(elements, call.size(*operands) + elements * width, dtype)

    return count


def _both_forms(names: str, arity: int, result_width: int = 0) -> dict[str, Formula]:
    return {
        name + "_" * in_place: _elementwise(arity, result_width, in_place)
        for name in names.split()
        for in_place in (False, True)
    }


def _reduction(dim_at: int = 1, keeps_value: bool = True, gives_index: bool = False) -> Formula:
    def count(call: Call) -> Work:
        shape, dims = call.shapes[0], call.value(dim_at)
        results: float = 1
        # `keepdim` follows the dimensions; a form without them has at most a dtype there.
        if shape and len(call.shapes) > dim_at + 1:
            listed = [dims] if isinstance(dims, int) else dims or range(len(shape))
            gone = {dim % len(shape) for dim in listed}
            kept = prod(size for dim, size in enumerate(shape) if dim not in gone)
            results = kept if call.values else nan
        width = call.width(0) * keeps_value + _INDEX * gives_index
        return Work(prod(shape), call.size(0) + results * width, call.dtype(0))

    return count


def _extreme(call: Call) -> Work:
    """`max` and `min`: of two tensors, along a dimension, or of all elements."""
    if len(call.shapes) == 2 and call.shapes[1]:
        return _elementwise(2)(call)
    return _reduction(gives_index=len(call.shapes) > 2)(call)


def _loss(call: Call) -> Work:
    """Of a prediction and a target."""
    return Work(call.elements(0), call.size(0, 1), call.dtype(0))


def _pass(flops: int, reads: tuple[int, ...]) -> Formula:
    """So many operations for each element of the first input, and a result of its size."""

    def count(call: Call) -> Work:
        return Work(flops * call.elements(0), call.size(0, *reads), call.dtype(0))

    return count


def _dropout(call: Call) -> Work:
    """It writes a mask too."""
    return Work(call.elements(0), 2 * call.size(0) + call.elements(0), call.dtype(0))


def _copy(call: Call) -> Work:
    return Work(0, call.size(0, 1), call.dtype(0))


def _fill(call: Call) -> Work:
    return Work(0, call.size(0), call.dtype(0))


def _select(call: Call) -> Work:
    """`index_select`: only the chosen slices are read."""
    shape, dim = call.shapes[0], call.values[1]
    elements = prod(shape) // shape[dim] * call.elements(2)
    return Work(0, 2 * elements * call.width(0) + call.size(2), call.dtype(0))


def _gather(call: Call) -> Work:
    return Work(0, 2 * call.elements(2) * call.width(0) + call.size(2), call.dtype(0))


def _embedding_backward(call: Call) -> Work:
    table = call.values[2] * call.shapes[0][-1] * call.width(0)
    return Work(call.elements(0), call.size(0, 1) + table, call.dtype(0))


_BOOL = ELEMENT_BYTES["bool"]
ELEMENTWISE: dict[str, Formula] = {
    **_both_forms(
        "abs neg sign sgn reciprocal sqrt rsqrt square exp exp2 expm1 log log2 log10 log1p sin cos "
        "tan asin acos atan sinh cosh tanh erf erfc erfinv floor ceil round trunc frac sigmoid "
        "logit relu gelu silu mish elu celu selu leaky_relu hardtanh hardswish hardsigmoid "
        "softplus threshold nan_to_num bitwise_not tril triu",
        arity=1,
    ),
    **_both_forms(
        "add sub rsub mul div floor_divide remainder fmod pow atan2 hypot xlogy maximum minimum "
        "clamp_min clamp_max bitwise_and bitwise_or bitwise_xor masked_fill _prelu_kernel",
        arity=2,
    ),
    **_both_forms("addcmul addcdiv lerp clamp where", arity=3),
    **_both_forms("isnan logical_not", arity=1, result_width=_BOOL),
    **_both_forms("eq ne lt le gt ge logical_and logical_or", arity=2, result_width=_BOOL),
    **{
        f"{name}_backward": _elementwise(2)
        for name in (
            *("threshold", "gelu", "silu", "mish", "sigmoid", "tanh", "logit", "softplus"),
            *("leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "native_dropout"),
        )
    },
    "elu_backward": _pass(1, reads=(0, 5)),
    **{f"{name}_loss_backward": _elementwise(3) for name in ("mse", "smooth_l1", "huber")},
    "native_dropout": _dropout,
}
REDUCTIONS: dict[str, Formula] = {
    **dict.fromkeys(
        ["sum", "nansum", "mean", "prod", "amax", "amin", "all", "any", "logsumexp", "var", "std"],
        _reduction(),
    ),
    **dict.fromkeys(["argmax", "argmin"], _reduction(keeps_value=False, gives_index=True)),
    **dict.fromkeys(["norm", "linalg_vector_norm"], _reduction(dim_at=2)),
    **dict.fromkeys(["max", "min"], _extreme),
    **dict.fromkeys(["cumsum", "cumprod"], _pass(1, reads=(0,))),
    **dict.fromkeys(["mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"], _loss),
    "embedding_dense_backward": _embedding_backward,
}
# Forward takes a mean (1) and a variance (3), and then normalises (1), scales and shifts (2).
# Backward normalises again (2), sums for the weight and bias (3) and for the input (4), and
# combines those (3). RMS norm has no mean and no shift. The statistics' own bytes are left out.
_BATCH_NORM = _pass(7, reads=(0, 1, 2))
NORMS: dict[str, Formula] = {
    "native_layer_norm": _pass(7, reads=(0, 2, 3)),
    "native_layer_norm_backward": _pass(12, reads=(0, 1, 5)),
    "native_group_norm": _pass(7, reads=(0, 1, 2)),
    "native_group_norm_backward": _pass(12, reads=(0, 1, 4)),
    **{f"{maker}_batch_norm": _BATCH_NORM for maker in ("native", "cudnn", "miopen")},
    **{f"_native_batch_norm_legit{form}": _BATCH_NORM for form in ("", "_no_training")},
    "_batch_norm_with_update": _BATCH_NORM,
    **{
        f"{maker}batch_norm_backward": _pass(12, reads=(0, 1, 2))
        for maker in ("", "native_", "cudnn_", "miopen_")
    },
    "_fused_rms_norm": _pass(4, reads=(0, 2)),
    "_fused_rms_norm_backward": _pass(9, reads=(0, 1, 4)),
    # A maximum, a difference, an exponential, a sum and a quotient.
    **dict.fromkeys(["_softmax", "_log_softmax"], _pass(5, reads=(0,))),
    **{f"{name}_backward_data": _pass(4, reads=(0, 1)) for name in ("_softmax", "_log_softmax")},
}
COPIES: dict[str, Formula] = {
    "copy_": _copy,
    **dict.fromkeys(["fill_", "zero_"], _fill),
    "index_select": _select,
    "gather": _gather,
}
