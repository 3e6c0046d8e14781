"""What the shapes of a step's tensors say: which are weights, and which carry the batch."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

import polars as pl

from torchblame.analysis.model.stages import Kind, Phase
from torchblame.analysis.plan.step import RecordedStep
from torchblame.store.dtypes import ELEMENT_BYTES
from torchblame.store.schema import NONE, Role

Shape = tuple[int, ...]

_VIEWS = {"aten::view", "aten::reshape", "aten::_unsafe_view", "aten::_reshape_alias"}
_ATTENTION = "aten::scaled_dot_product_attention"
_BATCH_AXES = 3  # as late as in [3, length, batch, width]


class Tensor(NamedTuple):
    shape: Shape
    bytes: int


class Call(NamedTuple):
    """An operator with its inputs."""

    name: str
    tensors: tuple[Tensor, ...]
    sizes: Shape  # its first list of numbers: the shape that a factory or a view is asked for
    module: int


class Calls:
    def __init__(self, step: RecordedStep) -> None:
        linked = step.linked
        self._names = linked.names
        self._ops = linked.with_lines(
            linked.ops.select("stack", "name", "shapes", "dtypes", "values")
        )
        self._keys = self._ops.select("name", "shapes", "dtypes", "values", "module").to_numpy()
        self._describe = functools.cache(self._described)

    def __getitem__(self, op: int) -> Call:
        return self._describe(*self._keys[op].tolist())

    def distinct(self, ops: pl.DataFrame) -> list[Call]:
        return list(dict.fromkeys(self[op] for op in ops.filter(pl.col("shapes") != NONE)["op"]))

    def _described(self, name: int, shapes: int, dtypes: int, values: int, module: int) -> Call:
        types = self._list(dtypes)
        tensors = []
        for index, given in enumerate(self._list(shapes)):
            shape = _shape(given)
            if shape and min(shape) > 0:
                dtype = str(types[index]) if index < len(types) else ""
                tensors.append(Tensor(shape, prod(shape) * ELEMENT_BYTES.get(dtype, 4)))
        sizes = next(filter(None, map(_shape, self._list(values))), ())
        return Call(self._names[name] or "", tuple(tensors), sizes, module)

    def _list(self, name: int) -> list[Any]:
        try:
            found = json.loads(self._names[name]) if name != NONE else []
        except (ValueError, TypeError, IndexError):  # a damaged trace
            return []
        return found if isinstance(found, list) else []


def _shape(given: object) -> Shape:
    is_shape = isinstance(given, list) and all(type(size) is int for size in given)
    return tuple(given) if is_shape and isinstance(given, list) else ()


class Weights:
    """Parameters and buffers. The census has their sizes and owners, and operators their shapes."""

    def __init__(self, step: RecordedStep, calls: Calls, ops: pl.DataFrame) -> None:
        weights = step.blocks.filter(pl.col("role").is_in([Role.PARAMETER, Role.BUFFER]))
        storages = step.ledger.table("storages")
        storages = storages.filter(pl.col("role").is_in([Role.PARAMETER, Role.BUFFER]))
        self.sizes = {*weights["bytes"], *storages["bytes"]}
        owned = set(storages.select("module", "bytes").unique().iter_rows())

        accumulating = step.linked.text(ops["name"]) == "torch::autograd::AccumulateGrad"
        updates = (pl.col("phase") == Phase.OPTIMIZER) | pl.col("parent").is_in(
            ops.filter(accumulating)["op"].implode()
        )
        found = {t for call in calls.distinct(ops.filter(updates)) for t in call.tensors}
        self._like_input: set[tuple[int, Shape]] = set()
        self._owned: dict[int, set[Shape]] = defaultdict(set)
        for call in calls.distinct(ops.filter(kind=Kind.FORWARD, parent=NONE)):
            # A layer's weight comes after its input, which may be just as large.
            by_size = {t.bytes: t for t in call.tensors if (call.module, t.bytes) in owned}
            if call.name == "aten::embedding":
                by_size = {t.bytes: t for t in call.tensors[:1]}
            elif call.tensors and call.tensors[0] not in found and len(call.tensors[0].shape) > 2:
                by_size = {size: t for size, t in by_size.items() if t is not call.tensors[0]}
            found |= {*by_size.values()}
            self._owned[call.module] |= {_unordered(t.shape) for t in by_size.values()}
            shapes = [_unordered(t.shape) for t in call.tensors]
            if len(shapes) > 1:
                flat = prod(call.tensors[0].shape[:-1]), call.tensors[0].shape[-1]
                if _unordered(flat) in shapes[1:]:
                    self._like_input.add((call.module, _unordered(flat)))
        self.sizes |= {tensor.bytes for tensor in found}
        self._shapes = {_unordered(tensor.shape) for tensor in found}

    def may_be(self, shape: Shape) -> bool:
        return _unordered(shape) in self._shapes

    def is_like_input(self, module: int, shape: Shape) -> bool:
        return (module, _unordered(shape)) in self._like_input

    def is_of(self, module: int, shape: Shape) -> bool:
        return _unordered(shape) in self._owned.get(module, ())


def _unordered(shape: Shape) -> Shape:
    """A weight is still one when it is transposed."""
    return tuple(sorted(shape)) if len(shape) == 2 else shape


class Shapes:
    def __init__(self, step: RecordedStep) -> None:
        self.calls = calls = Calls(step)
        ops = step.ops
        self.weights = Weights(step, calls, ops)
        self._forward = calls.distinct(ops.filter(kind=Kind.FORWARD, phase=Phase.FORWARD))
        everywhere = calls.distinct(ops.filter(pl.col("phase") != Phase.OPTIMIZER))
        self.tensors = {tensor for call in everywhere for tensor in call.tensors}
        self._loaders = [loader.get("batch_size") for loader in step.linked.meta.loaders]
        self._extents: set[int] = set()
        self._is_second = False  # the batch's axis, after the sequence's
        self.pairs: int | None = None  # the batch size, if the step compares all pairs of samples

    def find_batch(self) -> tuple[int, str] | None:
        """The recorded batch size, and what says so."""
        inputs = self._inputs()
        for size in self._loaders:
            if isinstance(size, int) and (not inputs or any(size in s[:2] for s in inputs[:3])):
                return size, "loader"
        if not inputs:
            return None
        # Attention always has the batch first, also in a model that has the sequence first.
        queries = (c.tensors[0].shape for c in self._forward if c.name == _ATTENTION and c.tensors)
        sizes = (shape[0] for shape in queries if len(shape) == 4 and shape[0] in inputs[0][:2])
        return next(sizes, inputs[0][0]), "shapes"

    def _inputs(self) -> list[Shape]:
        """What the modules' forward works on, in order."""
        in_modules = [call for call in self._forward if call.module != NONE]
        calls = in_modules or self._forward
        # A layer says more than the arithmetic on positions and masks that may come before it.
        layers = [c for c in calls if any(self.weights.may_be(t.shape) for t in c.tensors)]
        found = []
        for call in layers or calls:
            shapes = [tensor.shape for tensor in call.tensors]
            others = [shape for shape in shapes if not self.weights.may_be(shape)]
            if call.name in ("aten::linear", "aten::conv2d"):
                others = shapes
            found += others[:1]
        # The first layer may get the model's input transposed or flattened.
        for shape in (tensor.shape for call in calls for tensor in call.tensors if found):
            if prod(shape) == prod(found[0]) and len(shape) >= len(found[0]):
                return [shape, *found[1:]]
        return found

    def set_batch(self, batch: int) -> None:
        """Find the sizes of the axes that hold it, alone or flattened with others."""
        inputs = self._inputs()
        if not inputs:
            return
        lead = inputs[0][0]
        if 2 * sum(batch in shape[:2] for shape in inputs) > len(inputs) or batch == lead:
            axis = batch
            self._is_second = batch != lead
        elif lead % batch == 0 or batch % lead == 0:  # several crops, or a micro-batch
            axis = lead
        else:
            return
        self._extents = {axis}
        for call in self._forward:
            shapes = [tensor.shape for tensor in call.tensors]
            if call.name in _VIEWS and shapes and not self.weights.is_of(call.module, shapes[0]):
                self._extents |= self._after_view(shapes[0], call.sizes)
            elif axis > 1 and self._compares_pairs(call, shapes, axis):
                self.pairs = axis

    def carries_batch(self, shape: Shape) -> bool:
        return self._batch_axis(shape) is not None

    def is_whole_batch(self, shape: Shape) -> bool:
        """Not a data set whose width happens to be the batch size."""
        return self._batch_axis(shape) in (0, int(self._is_second))

    def _batch_axis(self, shape: Shape) -> int | None:
        for axis, size in enumerate(shape[:_BATCH_AXES]):
            if size in self._extents and (size > 1 or axis < 2):
                return axis
        return None

    def _after_view(self, shape: Shape, asked: Shape) -> set[int]:
        axis, known = self._batch_axis(shape), -prod(asked)
        target = tuple(prod(shape) // known if size < 0 < known else size for size in asked)
        if axis is None or self.carries_batch(target):
            return set()
        before = prod(shape[:axis])
        holders = (size for i, size in enumerate(target) if prod(target[: i + 1]) > before)
        return {next(holders, shape[axis])}

    def _compares_pairs(self, call: Call, shapes: list[Shape], axis: int) -> bool:
        if len(shapes) != 2 or any(self.weights.is_of(call.module, shape) for shape in shapes):
            return False
        left, right = shapes
        if call.name == "aten::mm":
            return left[0] == right[-1] == axis
        if call.name == "aten::cdist":
            return left[0] == right[0] == axis and len(left) == 2
        return {left[:2], right[:2]} == {(axis, 1), (1, axis)}


def sizes_of(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.bytes for tensor in tensors}
