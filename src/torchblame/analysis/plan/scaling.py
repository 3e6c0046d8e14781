"""Decides for each block whether it grows with the batch, and admits where that can't be told."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.stages import Kind, Phase
from torchblame.analysis.plan.shapes import Call, Shapes, Tensor, sizes_of
from torchblame.analysis.plan.step import RecordedStep
from torchblame.store.schema import NONE, OpKind, Role

Floats = NDArray[np.float64]

# A GPU's allocator rounds every request up, and leaves a large one the rest of a block up to this.
ROUNDING_BYTES, UNSPLIT_BYTES = 511, 1 << 20
# A GPU's reduction keeps partial sums for as many thread blocks as fill a large device.
_REDUCTIONS, _MOST_PARTIAL_SUMS_BYTES = ("aten::sum", "aten::mean"), 128 << 20
_MOST_FED = 2  # more tensors of an input's size than this are a data set
# Their input only lends its type, or is yet to be given its size.
_FACTORIES = ("aten::empty_strided", "aten::new_", "aten::resize_")


class Powers(NamedTuple):
    """Of the batch size, with which a block grows."""

    least: int
    likely: int
    most: int


FIXED, LINEAR, SQUARE = Powers(0, 0, 0), Powers(1, 1, 1), Powers(2, 2, 2)
MAYBE_FIXED, MAYBE_LINEAR, MAYBE_SQUARE = Powers(0, 0, 1), Powers(0, 1, 1), Powers(1, 2, 2)


@dataclass(frozen=True)
class Scaling:
    """By block. Only `varying` of its `bytes` follows the batch."""

    bytes: Floats
    varying: Floats
    powers: Floats  # a row of `Powers` for each
    ceiling: Floats

    def at(self, factor: float) -> tuple[Floats, Floats, Floats]:
        """The least, likely and greatest sizes at `factor` times the batch."""
        sizes = (self.bytes - self.varying)[:, None] + self.varying[:, None] * factor**self.powers
        sizes = sizes.clip(max=self.ceiling[:, None])
        return sizes.min(axis=1), sizes[:, 1], sizes.max(axis=1)

    def without_doubt(self) -> "Scaling":
        return replace(self, powers=self.powers[:, [1, 1, 1]])


def find_scaling(step: RecordedStep, shapes: Shapes) -> Scaling:
    judge = _Judge(step, shapes)
    columns = step.blocks.select("bytes", "op", "role", "phase", "kind", "born_ns", "died_ns")
    blocks = [_Block(*row) for row in columns.iter_rows()]
    # Backwards, since of a node's two gradients of one size, the weight's is made last.
    powers = [judge.powers(block) for block in reversed(blocks)][::-1]
    return Scaling(
        np.array([block.bytes for block in blocks], dtype=float),
        np.array([judge.requested(block.bytes) for block in blocks], dtype=float),
        np.array(powers, dtype=float),
        np.array([judge.ceiling(block) for block in blocks], dtype=float),
    )


class _Block(NamedTuple):
    bytes: int
    op: int
    role: int
    phase: int
    kind: int
    born_ns: int
    died_ns: int


class _Judge:
    def __init__(self, step: RecordedStep, shapes: Shapes) -> None:
        self._step, self._shapes, self._weights = step, shapes, shapes.weights
        ops = step.linked.ops
        self._parent, self._origin = ints(ops, "parent"), ints(ops, "origin")
        self._end_ns = ints(ops, "start_ns") + ints(ops, "dur_ns")
        self._is_task = ints(ops, "op_kind") == OpKind.BACKWARD_TASK
        batched = [t for t in shapes.tensors if shapes.carries_batch(t.shape)]
        self._batched = sizes_of(batched)
        self._weight_sizes = self._weights.sizes
        self._known = sorted({0} | sizes_of(shapes.tensors) | self._weights.sizes)
        squares = [t for t in batched if t.shape[:2] == (shapes.pairs, shapes.pairs)]
        self._squares = sizes_of(squares)
        self._linear = sizes_of(set(batched) - set(squares))
        if any(self._weights.may_be(t.shape) for t in squares):  # a width equals the batch size
            self._linear = self._batched
        self._fed = self._fed_sizes()
        lasting = step.blocks.filter(pl.col("born_ns") < step.start_ns, role=NONE)
        self._lasting = Counter(lasting.filter(pl.col("died_ns") >= step.end_ns)["bytes"])
        gradients = step.blocks.filter(pl.col("op") != NONE, role=Role.GRADIENT)
        self._weight_gradients = {
            (self._task(op), size) for op, size in gradients.select("op", "bytes").iter_rows()
        }

    def requested(self, size: int) -> int:
        """The size of the tensor in a block."""
        if self._step.device == "cpu":
            return size
        below = self._known[bisect_right(self._known, size) - 1]
        slack = UNSPLIT_BYTES if below > UNSPLIT_BYTES else ROUNDING_BYTES
        return below if below and size - below <= slack else size

    def ceiling(self, block: _Block) -> float:
        return (
            max(block.bytes, _MOST_PARTIAL_SUMS_BYTES) if self._is_partial_sums(block) else np.inf
        )

    def _is_partial_sums(self, block: _Block) -> bool:
        if self._step.device == "cpu" or block.op == NONE or block.died_ns > self._end_ns[block.op]:
            return False
        return self._shapes.calls[block.op].name in _REDUCTIONS

    def _among(self, size: int, sizes: Container[int]) -> bool:
        return self.requested(size) in sizes

    def powers(self, block: _Block) -> Powers:
        if block.role != NONE or block.phase == Phase.OPTIMIZER:
            return FIXED
        if block.born_ns < self._step.start_ns and block.died_ns >= self._step.end_ns:
            return self._of_lasting(block.bytes)
        powers = self._of_passing(block)
        if powers.likely and self._among(block.bytes, self._squares):
            return MAYBE_SQUARE if self._among(block.bytes, self._linear) else SQUARE
        return powers

    def _of_lasting(self, size: int) -> Powers:
        """Such as a data set, or one batch that is used again and again."""
        if not self._among(size, self._fed):
            return FIXED
        if self._lasting[size] <= _MOST_FED:
            return LINEAR
        return FIXED if self._among(size, self._weight_sizes) else MAYBE_FIXED

    def _fed_sizes(self) -> set[int]:
        """Of the tensors with a batch axis that the step uses before it makes any of their size."""
        step = self._step
        made = step.blocks.filter(pl.col("born_ns") >= step.start_ns).reverse()
        first_made = {self.requested(size): at for size, at in made["bytes", "born_ns"].iter_rows()}
        fed = set()
        forward = step.ops.filter(parent=NONE, kind=Kind.FORWARD)
        for op, start_ns in forward.select("op", "start_ns").iter_rows():
            call = self._shapes.calls[op]
            for tensor in call.tensors:
                is_new = start_ns < first_made.get(tensor.bytes, step.end_ns)
                if (
                    is_new
                    and self._shapes.is_whole_batch(tensor.shape)
                    and self._is_batched(tensor, call)
                ):
                    fed.add(tensor.bytes)
        return fed

    def _is_batched(self, tensor: Tensor, call: Call) -> bool:
        """For a weight's shape too, if it is the input of that weight's layer."""
        if not self._shapes.carries_batch(tensor.shape):
            return False
        if not self._weights.is_of(call.module, tensor.shape):
            return True
        others = (t for t in call.tensors if not self._weights.is_of(call.module, t.shape))
        matrices = sum(len(t.shape) > 1 for t in call.tensors)
        return matrices > 1 and not any(self._shapes.carries_batch(t.shape) for t in others)

    def _of_passing(self, block: _Block) -> Powers:
        calls, shapes = self._shapes.calls, self._shapes
        maker = self._maker(block.op)
        asked = calls[block.op].sizes if block.op not in (NONE, maker) else ()
        size_is_batched = self._among(block.bytes, self._batched)
        if maker == NONE:
            if asked and not self._weights.may_be(asked):
                return LINEAR if shapes.carries_batch(asked) else MAYBE_FIXED
            if self._among(block.bytes, self._weight_sizes):
                return MAYBE_LINEAR if size_is_batched else MAYBE_FIXED
            return LINEAR if size_is_batched else MAYBE_LINEAR

        origin = self._origin[block.op] if block.kind == Kind.BACKWARD else NONE
        context = [calls[op] for op in (maker, origin) if op != NONE]
        inputs = [(tensor, call) for call in context for tensor in call.tensors]
        batched = [t for t, call in inputs if self._is_batched(t, call)]
        weights = [
            t
            for t, call in inputs
            if self._weights.is_of(call.module, t.shape)
            or (self._weights.may_be(t.shape) and not shapes.carries_batch(t.shape))
        ]
        if not batched:
            return self._without_batch(inputs, weights)
        if self._is_partial_sums(block):
            return LINEAR
        is_result = block.died_ns > self._end_ns[maker]
        if self._among(block.bytes, sizes_of(weights)):
            if origin != NONE and is_result:
                return self._of_gradient(block, batched)
            if not size_is_batched:
                return FIXED
            return LINEAR if is_result else MAYBE_LINEAR
        if size_is_batched or shapes.carries_batch(asked):
            return LINEAR
        if self._among(block.bytes, self._weight_sizes):
            return FIXED
        if is_result and len(asked) == 1 and block.bytes > max(sizes_of(batched)):
            return LINEAR  # a recurrent layer keeps all its activations in one flat buffer
        return MAYBE_LINEAR if is_result else MAYBE_FIXED

    def _without_batch(self, inputs: list[tuple[Tensor, Call]], weights: list[Tensor]) -> Powers:
        if len(weights) < len(inputs):
            return MAYBE_FIXED  # a mask, a graph's edges, an expert's share of the tokens
        # A layer's input can have the very shape of its weight.
        return MAYBE_FIXED if self._is_doubled(inputs[0][1].module, weights) else FIXED

    def _is_doubled(self, module: int, weights: list[Tensor]) -> bool:
        return any(self._weights.is_like_input(module, t.shape) for t in weights)

    def _of_gradient(self, block: _Block, batched: list[Tensor]) -> Powers:
        key = self._task(block.op), block.bytes
        if self._among(block.bytes, sizes_of(batched)) and key in self._weight_gradients:
            return LINEAR
        self._weight_gradients.add(key)
        return FIXED

    def _maker(self, op: int) -> int:
        """The innermost operator whose inputs say what the block is for."""
        while op != NONE:
            call = self._shapes.calls[op]
            if call.tensors and not call.name.startswith(_FACTORIES):
                break
            op = int(self._parent[op])
        return op

    def _task(self, op: int) -> int:
        while op != NONE and not self._is_task[op]:
            op = int(self._parent[op])
        return op
