"""A process's tables in memory, as Arrow."""

import functools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa

from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, TABLES

# Values in a list, or fixed-width integers already packed.
Column = Sequence[Any] | bytes

_TYPE_CODES = {"int8": "b", "int32": "i", "int64": "q"}


@dataclass
class Process:
    """One process of a recording or trace. `tables` has every table, empty ones included."""

    meta: ProcessMeta
    tables: dict[str, pa.Table]


@functools.cache
def arrow_schema(table: str) -> pa.Schema:
    return pa.schema([(name, getattr(pa, kind)()) for name, kind in TABLES[table].items()])


def empty_table(table: str) -> pa.Table:
    return pa.Table.from_batches([], arrow_schema(table))


def batch_from_columns(table: str, columns: Sequence[Column]) -> pa.RecordBatch:
    """Columns in the schema's order. Those left off the end were not measured."""
    kinds = list(TABLES[table].values())
    given = zip(kinds[: len(columns)], columns, strict=True)
    arrays = [_array(kind, column) for kind, column in given]
    arrays += [_missing(kind, len(arrays[0])) for kind in kinds[len(columns) :]]
    return pa.RecordBatch.from_arrays(arrays, schema=arrow_schema(table))


def batch_from_rows(table: str, rows: Sequence[Sequence[Any]]) -> pa.RecordBatch:
    return batch_from_columns(table, list(zip(*rows, strict=True)) or [()] * len(TABLES[table]))


def process_from_rows(meta: ProcessMeta, rows: Mapping[str, Sequence[Sequence[Any]]]) -> Process:
    batches = {table: batch_from_rows(table, rows.get(table, [])) for table in TABLES}
    return Process(meta, {table: pa.Table.from_batches([b]) for table, b in batches.items()})


def conformed(table: str, stored: pa.Table) -> pa.Table:
    """With the columns that this version knows, whichever version wrote it."""
    schema = arrow_schema(table)
    if stored.schema == schema:
        return stored
    columns = [
        stored[name] if name in stored.schema.names else _missing(kind, stored.num_rows)
        for name, kind in TABLES[table].items()
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _missing(kind: str, rows: int) -> pa.Array:
    if kind == "string":
        return _array(kind, [""] * rows)
    return _array(kind, array(_TYPE_CODES[kind], [NONE]).tobytes() * rows)


# `pa.array` would import pandas into the training process, so arrays are made from buffers.
def _array(kind: str, column: Column) -> pa.Array:
    if kind == "string":
        encoded = [str(text).encode("utf-8", "backslashreplace") for text in column]
        offsets = array("i", accumulate(map(len, encoded), initial=0))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
        return pa.Array.from_buffers(pa.string(), len(encoded), buffers)
    data = pa.py_buffer(column if isinstance(column, bytes) else array(_TYPE_CODES[kind], column))
    arrow_type = getattr(pa, kind)()
    return pa.Array.from_buffers(arrow_type, data.size // arrow_type.byte_width, [None, data])
