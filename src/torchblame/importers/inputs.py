"""An operator's inputs, from Kineto's spelling into a recording's."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
import polars as pl

from torchblame.importers.events import UNDECODABLE
from torchblame.importers.numbers import wholes
from torchblame.importers.vocabulary import Vocabulary
from torchblame.store.schema import NONE

# torch's name, its size in bytes, and Kineto's names: the C++ type and the `ScalarType`.
_TYPES = [
    ("float32", 4, "float"),
    ("float64", 8, "double"),
    ("float16", 2, "half"),
    ("bfloat16", 2),
    ("int64", 8, "long", "long int", "long long", "__int64"),
    ("int32", 4, "int"),
    ("int16", 2, "short", "short int"),
    ("int8", 1, "char", "signed char"),
    ("uint8", 1, "byte", "unsigned char"),
    ("uint16", 2, "short unsigned int"),
    ("uint32", 4, "unsigned int"),
    ("uint64", 8, "long unsigned int"),
    ("bool", 1),
    ("complex64", 8, "complexfloat", "complex<float>"),
    ("complex128", 16, "complexdouble", "complex<double>"),
    *((f"float8_{form}", 1) for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
]
_DTYPES = {spelled: name for name, _, *others in _TYPES for spelled in (name, *others)}
ELEMENT_BYTES = {name: size for name, size, *_ in _TYPES}


def input_columns(ops: pl.DataFrame, words: Vocabulary) -> dict[str, pl.Expr]:
    """`shapes`, `values` and `dtypes`, as ids of names."""
    inputs = list(words.inputs)

    def column(name: str, convert: Callable[[Any], Any]) -> pl.Expr:
        names = [NONE] * len(inputs)
        for index in ops[name].unique().sort():
            if index != NONE and (listed := parsed_list(inputs[index])):
                text = msgspec.json.encode([convert(item) for item in listed]).decode()
                names[index] = words.names[text]
        return lookup(name, names)

    return {
        "shapes": column("dims", lambda sizes: wholes(sizes) or []),
        "values": column("values", _value),
        "dtypes": column("types", _tensor_type),
    }


def lookup(column: str, values: list[int]) -> pl.Expr:
    if not values:
        return pl.lit(NONE, pl.Int32)
    # NONE indexes from the end.
    return pl.lit(pl.Series([*values, NONE], dtype=pl.Int32)).gather(pl.col(column))


def dtype_of(spelled: object) -> str:
    return _DTYPES.get(str(spelled).lower().rpartition("::")[2], "")


def _tensor_type(spelled: object) -> str:
    """Empty for what is not a tensor: `Int` and `Bool` are Python's, `int` and `bool` tensors."""
    return "" if str(spelled)[:1].isupper() else dtype_of(spelled)


def parsed_list(text: bytes | str) -> list[Any]:
    """A list, which some writers put inside a string."""
    value = _parsed(text)
    value = _parsed(value) if isinstance(value, str) else value
    return value if isinstance(value, list) else []


def _parsed(text: bytes | str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (*UNDECODABLE, RecursionError):
        return None


def _value(value: Any) -> Any:
    """Kineto writes each value as C++ prints it: "", "True", "1.", "[1, 1]"."""
    if isinstance(value, str):
        value = _parsed(re.sub(r"\.(?!\d)", ".0", value.lower()))
    else:  # a tool has made numbers of them, and cannot have known which were floats
        value = (wholes([value]) or [wholes(value) or value])[0]
    numbers = value if isinstance(value, list) else [value]
    return value if all(isinstance(number, int | float) for number in numbers) else None
