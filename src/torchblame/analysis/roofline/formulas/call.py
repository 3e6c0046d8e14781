"""What a formula is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from math import nan, prod
from typing import Any, NamedTuple

from torchblame.store.dtypes import ELEMENT_BYTES


def width_of(dtype: str) -> float:
    return ELEMENT_BYTES.get(dtype, nan)


class Work(NamedTuple):
    flops: float
    bytes: float  # NaN where the inputs don't determine it, as it then is in any sum
    dtype: str  # what it computes in; empty if not recorded
    repeated_flops: float = 0  # the part of `flops` that forward had done already


@dataclass(frozen=True)
class Call:
    """An operator's inputs, by position. Old recordings and traces have only the shapes."""

    shapes: list[list[int]]
    values: list[Any]
    dtypes: list[str]

    def dtype(self, index: int) -> str:
        return self.dtypes[index] if index < len(self.dtypes) else ""

    def value(self, index: int) -> Any:
        return self.values[index] if index < len(self.values) else None

    def flag(self, index: int) -> bool:
        """False if the call ends before it."""
        if index >= len(self.shapes):
            return False
        if not isinstance(value := self.value(index), bool):
            raise ValueError
        return value

    def elements(self, index: int) -> int:
        return prod(self.shapes[index])

    def width(self, index: int) -> float:
        return width_of(self.dtype(index))

    def has_tensor(self, index: int) -> bool:
        return index < len(self.shapes) and bool(self.shapes[index] or self.dtype(index))

    def size(self, *indices: int) -> float:
        """The bytes of those of these inputs that are tensors."""
        return sum(self.elements(i) * self.width(i) for i in indices if self.has_tensor(i))


# Raises ValueError, TypeError, LookupError or ArithmeticError where the inputs don't fit.
Formula = Callable[[Call], Work]
