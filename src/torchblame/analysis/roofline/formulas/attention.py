"""Fused attention: its products over the pairs of a query and a key that it does not skip."""

from dataclasses import dataclass

from torchblame.analysis.roofline.formulas.call import Call, Formula, Work

_FROM_BOTTOM_RIGHT = 2  # the memory-efficient kernel's `custom_mask_type`
_SCALES = 3  # that the 8-bit forms take before their options


@dataclass(frozen=True)
class _Attention:
    """Where an operator has its inputs."""

    causal: int
    backward: bool = False  # then the output's gradient comes before the query, key and value
    bias: int | None = None
    # The kernels' own entry points have the heads after the positions, and count the diagonal from
    # the last query and key. Those of `scaled_dot_product_attention` count it from the first.
    low_level: bool = False
    window: int | None = None  # how far a query sees to the left; to the right comes next
    offsets: int | None = None  # of packed sequences, whose lengths are only on the device

    def __call__(self, call: Call) -> Work:
        first = int(self.backward)
        if self.offsets is not None and call.has_tensor(self.offsets):
            raise ValueError
        (batch, heads, queries, key_size), (_, _, keys, _), (_, _, _, value_size) = (
            (b, y, x, d) if self.low_level else (b, x, y, d)
            for b, x, y, d in call.shapes[first : first + 3]
        )
        pairs = batch * heads * self._pairs(call, queries, keys)
        inputs = call.size(first, first + 1, first + 2)
        output = batch * heads * queries * value_size * call.width(first)
        bias = call.size(self.bias) if self.bias else 0
        scores, mixing = 2 * pairs * key_size, 2 * pairs * value_size
        if not self.backward:
            return Work(scores + mixing, inputs + output + bias, call.dtype(first))
        # Two gradients for each product, and the scores again, since forward did not keep them.
        moved = 2 * (inputs + output) + bias
        return Work(3 * scores + 2 * mixing, moved, call.dtype(first), repeated_flops=scores)

    def _pairs(self, call: Call, queries: int, keys: int) -> float:
        shift = _SCALES * call.dtype(0).startswith("float8")
        mask = call.value(self.causal + shift)
        if type(mask) is int:
            causal, from_last = mask > 0, mask == _FROM_BOTTOM_RIGHT
        else:
            causal, from_last = call.flag(self.causal + shift), self.low_level
        left, right = (call.value(self.window + shift + n) if self.window else None for n in (0, 1))
        everything = queries + keys
        left, right = (n if type(n) is int and n >= 0 else everything for n in (left, right))
        diagonal = (keys - queries) * from_last
        ahead = _up_to(diagonal + (0 if causal else right), queries, keys)
        return ahead - _up_to(diagonal - left, queries, keys)


def _up_to(reach: int, queries: int, keys: int) -> float:
    """The area of the scores in which a key is at most `reach` positions after its query."""

    def corner(side: int) -> float:
        return max(side, 0) ** 2 / 2

    beyond = queries + reach
    return corner(beyond) - corner(reach) - corner(beyond - keys) + corner(reach - keys)


_SDPA = "aten::_scaled_dot_product"
ATTENTION: dict[str, Formula] = {
    f"{_SDPA}_flash_attention_for_cpu": _Attention(4, bias=5),
    f"{_SDPA}_flash_attention_for_cpu_backward": _Attention(7, True, bias=8),
    f"{_SDPA}_flash_attention": _Attention(4),
    f"{_SDPA}_flash_attention_backward": _Attention(11, True),
    f"{_SDPA}_efficient_attention": _Attention(6, bias=3),
    f"{_SDPA}_efficient_attention_backward": _Attention(11, True, bias=4),
    f"{_SDPA}_cudnn_attention": _Attention(6, bias=3),
    f"{_SDPA}_cudnn_attention_backward": _Attention(14, True, bias=8),
    f"{_SDPA}_fused_attention_overrideable": _Attention(5, bias=3),
    f"{_SDPA}_fused_attention_overrideable_backward": _Attention(13, True, bias=4),
    f"{_SDPA}_attention_math_for_mps": _Attention(5, bias=3),
    "aten::_cudnn_attention_forward": _Attention(10, bias=3, offsets=4),
    "aten::_cudnn_attention_backward": _Attention(14, True, bias=8, offsets=9),
    "aten::_flash_attention_forward": _Attention(8, low_level=True, window=11),
    "aten::_flash_attention_backward": _Attention(11, True, low_level=True, window=15),
    "aten::_efficient_attention_forward": _Attention(9, bias=3, low_level=True, offsets=4),
    "aten::_efficient_attention_backward": _Attention(14, True, 4, low_level=True, offsets=6),
    # The flash-attn package.
    "flash_attn::_flash_attn_forward": _Attention(5, low_level=True, window=6),
    "flash_attn::_flash_attn_backward": _Attention(11, True, low_level=True, window=12),
}
