"""Counts the padding in a batch that is still on the host. It runs no operator."""

import ctypes
from collections import UserDict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from torchblame.record.program.objects import attributes, is_a

_MASK = "attention_mask"
_TYPES = {torch.int64: "i8", torch.int32: "i4", torch.uint8: "u1", torch.bool: "u1"}
_LEAST_WIDTH, _MOST_ELEMENTS = 16, 1 << 18
_MOST_FIELDS, _DEEPEST = 16, 2


class Padding(NamedTuple):
    rows: int
    width: int
    longest: int
    tokens: int


def padding_of(batch: object) -> Padding | None:
    """By its attention mask, or else by the value that ends the rows of its first ids."""
    with torch._C.DisableTorchFunction():
        fields = [(name, value) for name, value in _fields(None, batch, 0) if _is_tokens(value)]
        if not fields:
            return None
        name, tensor = next((field for field in fields if field[0] == _MASK), fields[0])
        if name != _MASK and tensor.element_size() == 1:
            return None
        stored = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        values = np.frombuffer(stored, _TYPES[tensor.dtype]).reshape(tuple(tensor.shape))
    lengths = np.count_nonzero(values, axis=1) if name == _MASK else _lengths(values)
    return Padding(len(values), values.shape[1], int(lengths.max()), int(lengths.sum()))


def _lengths(ids: np.ndarray) -> np.ndarray:
    endings, counts = np.unique(ids[:, -1], return_counts=True)
    is_token = ids[:, ::-1] != endings[counts.argmax()]
    lengths: np.ndarray = ids.shape[1] - is_token.argmax(axis=1)
    return lengths


def _fields(name: str | None, value: Any, depth: int) -> Iterator[tuple[str | None, Any]]:
    """Through the containers' own storage, since a subclass's methods are the program's code."""
    if is_a(value, torch.Tensor) or depth == _DEEPEST:
        yield name, value
        return
    if is_a(value, UserDict):  # as Transformers' batches are
        value = attributes(value).get("data")
    if is_a(value, dict):
        for key, item in list(islice(dict.items(value), _MOST_FIELDS)):
            yield from _fields(key if type(key) is str else None, item, depth + 1)
    for kind in (list, tuple):
        if is_a(value, kind):
            for item in islice(kind.__iter__(value), _MOST_FIELDS):  # type: ignore[arg-type]
                yield from _fields(None, item, depth + 1)


def _is_tokens(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not value.is_nested
        and value.dtype in _TYPES
        and value.dim() == 2
        and value.shape[1] >= _LEAST_WIDTH
        and 0 < value.numel() <= _MOST_ELEMENTS
        and value.is_contiguous()
        and torch._C._has_storage(value)
        and not torch._is_functional_tensor(value)
        and value.untyped_storage().nbytes()
        >= value.storage_offset() * value.element_size() + value.nbytes
    )
