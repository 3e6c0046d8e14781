"""An operator's inputs, from Kineto's spelling into a recording's."""

import functools
import re
from collections.abc import Callable
from typing import Any

import msgspec
import polars as pl

from torchblame.importers.parsing.events import UNDECODABLE
from torchblame.importers.parsing.numbers import whole, wholes
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.store.dtypes import tensor_dtype
from torchblame.store.schema import NONE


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
        "dtypes": column("types", tensor_dtype),
    }


def lookup(column: str, values: list[int]) -> pl.Expr:
    if not values:
        return pl.lit(NONE, pl.Int32)
    # NONE indexes from the end.
    return pl.lit(pl.Series([*values, NONE], dtype=pl.Int32)).gather(pl.col(column))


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
        return _printed_value(value)
    if isinstance(value, list):  # a tool has made numbers of them, perhaps all floats
        value = wholes(value) or value
    elif whole(value) is not None:
        value = whole(value)
    return _if_numbers(value)


@functools.lru_cache(maxsize=1024)
def _printed_value(text: str) -> Any:
    return _if_numbers(_parsed(re.sub(r"\.(?!\d)", ".0", text.lower())))


def _if_numbers(value: Any) -> Any:
    numbers = value if isinstance(value, list) else [value]
    return value if all(isinstance(number, int | float) for number in numbers) else None
