"""Chrome trace events as JSON text, made a whole column at a time."""

from collections.abc import Iterator
from typing import Any

import msgspec
import polars as pl

_SLICE_ROWS = 20_000

# Keys and their values. A key is left out of the events where its value is null.
Fields = dict[str, "pl.Expr | Raw"]


class Raw:
    """A column that already holds JSON."""

    def __init__(self, text: pl.Expr) -> None:
        self.text = text


def events(rows: pl.DataFrame, fields: Fields, args: Fields | None = None) -> Iterator[bytes]:
    """One event for each row, each on its own line after a comma."""
    text = _object({**fields, "args": Raw(_object(args))} if args else fields)
    for part in rows.iter_slices(_SLICE_ROWS):
        lines = part.with_columns(event=",\n" + text)["event"]
        yield "".join(lines.to_list()).encode()


def event(**fields: Any) -> bytes:
    return b",\n" + msgspec.json.encode(fields)


def micros(nanoseconds: pl.Expr) -> Raw:
    """Exact, which a float would not be in a long run."""
    size = nanoseconds.abs()
    sign = pl.when(nanoseconds < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    return Raw(pl.format("{}{}.{}", sign, size // 1000, (size % 1000).cast(pl.String).str.zfill(3)))


def integers(*columns: str) -> Raw:
    return Raw("[" + pl.concat_str(columns, separator=",") + "]")


def _object(fields: Fields) -> pl.Expr:
    members = [f'"{key}":' + _json(value) for key, value in fields.items()]
    return "{" + pl.concat_str(members, separator=",", ignore_nulls=True) + "}"


def _json(value: pl.Expr | Raw) -> pl.Expr:
    if isinstance(value, Raw):
        return value.text
    # Polars encodes only structs.
    encoded = pl.struct(v=value).struct.json_encode().str.slice(len('{"v":')).str.head(-1)
    return pl.when(value.is_not_null()).then(encoded)
