"""Matrix products, recurrent layers and convolutions. A multiply-add is two operations."""

from math import nan, prod

from torchblame.analysis.roofline.formulas.call import Call, Formula, Work
from torchblame.store.dtypes import ELEMENT_BYTES

_GATES = (1, 1, 4, 3)  # by cuDNN's mode: two plain kinds, LSTM and GRU


def _product(first: int, batches_add_up: bool = False, result_width: int = 0) -> Formula:
    """Of inputs `first` and `first + 1`: vectors, matrices or batches. A bias comes before."""

    def count(call: Call) -> Work:
        left, right = call.shapes[first], call.shapes[first + 1]
        inner, columns = right[-2:] if len(right) > 1 else (right[0], 1)
        if left[-1] != inner:
            raise ValueError
        results = prod(left[batches_add_up:-1]) * columns
        moved = call.size(*range(first + 2)) + results * (result_width or call.width(first))
        return Work(2 * prod(left) * columns, moved, call.dtype(first))

    return count


def _quantised_product(call: Call) -> Work:
    """The weight has a row for each column of the result."""
    (rows, inner), (columns, _) = call.shapes[:2]
    moved = call.size(0, 1, 2) + rows * columns * call.width(0)
    return Work(2 * rows * inner * columns, moved, call.dtype(0))


def _grouped_product(call: Call) -> Work:
    """Offsets share out one dimension among the groups, so each element meets only one group."""
    left, right = call.shapes[:2]
    if left[-1] != right[-2]:
        raise ValueError
    (rows, inner), columns = left[-2:], right[-1]
    batches = left[0] if len(left) == len(right) == 3 else 1
    offsets = next((s for s in call.shapes[:1:-1] if len(s) == 1), [1])
    results = rows * columns * (offsets[0] if len(left) == len(right) == 2 else batches)
    moved = call.size(0, 1) + results * max(call.width(0), ELEMENT_BYTES["bfloat16"])
    return Work(2 * batches * rows * inner * columns, moved, call.dtype(0))


def _onednn_rnn(passes: int) -> Formula:
    """One layer in one direction. How often it reads its weights is the library's secret."""

    def count(call: Call) -> Work:
        weights = call.elements(1) + call.elements(2)
        return Work(passes * 2 * prod(call.shapes[0][:-1]) * weights, nan, call.dtype(0))

    return count


def _cudnn_rnn(mode_at: int, bidirectional_at: int, passes: int) -> Formula:
    def count(call: Call) -> Work:
        *positions, features = call.shapes[0]
        mode, hidden, projected, layers = call.values[mode_at : mode_at + 4]
        directions, state = 1 + call.flag(bidirectional_at), projected or hidden
        inputs = features + (layers - 1) * directions * state + layers * state
        weights = directions * hidden * (_GATES[mode] * inputs + layers * projected)
        return Work(passes * 2 * prod(positions) * weights, nan, call.dtype(0))

    return count


def _convolution(call: Call) -> Work:
    (batch, _, *extent), weight = call.shapes[:2]
    stride, padding, dilation, transposed, extra, groups = call.values[3:9]
    if not isinstance(transposed, bool):
        raise ValueError
    options = (o * len(extent) if len(o) == 1 else o for o in (stride, padding, dilation, extra))
    result = [
        (size - 1) * step - 2 * pad + spread * (kernel - 1) + more + 1
        if transposed
        else (size + 2 * pad - spread * (kernel - 1) - 1) // step + 1
        for size, kernel, step, pad, spread, more in zip(extent, weight[2:], *options, strict=True)
    ]
    channels = weight[1] * groups if transposed else weight[0]
    moved = call.size(0, 1, 2) + batch * channels * prod(result) * call.width(0)
    # A weight is applied once at each position of the output or, if transposed, of the input.
    # Its second dimension is already divided by the number of groups.
    positions = batch * prod(extent if transposed else result)
    return Work(2 * positions * prod(weight), moved, call.dtype(0))


def _convolution_backward(call: Call) -> Work:
    output, source, weight = call.shapes[:3]
    for_input, for_weight, _ = call.values[10]
    if len(weight) < 3:
        raise ValueError
    batch, _, *extent = source if call.flag(7) else output
    # Each gradient reads one of the input and the weight, and writes the like of the other.
    passes = bool(for_input) + bool(for_weight)
    moved = call.size(0) + passes * call.size(1, 2)
    return Work(passes * 2 * batch * prod(extent) * prod(weight), moved, call.dtype(0))


PRODUCTS: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot"], _product(0)),
    **dict.fromkeys(["addmm", "baddbmm", "addmv", "_addmm_activation"], _product(1)),
    **dict.fromkeys(["addmm_", "baddbmm_", "addmv_"], _product(1)),
    **dict.fromkeys(["addbmm", "addbmm_"], _product(1, batches_add_up=True)),
    "_int_mm": _product(0, result_width=ELEMENT_BYTES["int32"]),
    **dict.fromkeys(
        ["_scaled_mm", "_scaled_mm_v2"], _product(0, result_width=ELEMENT_BYTES["bfloat16"])
    ),
    "_weight_int8pack_mm": _quantised_product,
    **dict.fromkeys(["_grouped_mm", "_scaled_grouped_mm"], _grouped_product),
    "mkldnn_rnn_layer": _onednn_rnn(passes=1),
    "mkldnn_rnn_layer_backward": _onednn_rnn(passes=2),
    "_cudnn_rnn": _cudnn_rnn(6, 13, passes=1),
    "_cudnn_rnn_backward": _cudnn_rnn(10, 17, passes=2),
}
CONVOLUTIONS: dict[str, Formula] = {
    # Traced TorchScript calls `_convolution` directly.
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    "convolution_backward": _convolution_backward,
}
