"""Parsed events as frames, and frames as a recording's tables."""

import numpy as np
import polars as pl
import pyarrow as pa

from torchblame.importers.parsing.rows import Batch
from torchblame.store.schema import NONE, TABLES

MAX_DURATION_US = 3 * 86_400 * 10**6  # no profiling window lasts three days


def as_frame(batch: Batch) -> pl.DataFrame:
    """Its integers, `start_ns`, and `dur_ns` unless they are instants. Bad times are left out."""
    columns = [pl.Series(name, values) for name, values in batch.integers.items()]
    starts = _nanoseconds(batch.starts)[: batch.size]
    usable = np.ones(batch.size, dtype=bool)
    columns.append(starts)
    if (micros := batch.durations) is not None:
        usable = (micros >= 0) & (micros <= MAX_DURATION_US)
        nanos = np.rint(np.where(usable, micros, 0) * 1000).astype(np.int64)
        columns.append(pl.Series("dur_ns", nanos))
    frame = pl.DataFrame(columns)
    if starts.has_nulls() or not usable.all():
        frame = frame.filter(starts.is_not_null().to_numpy() & usable)
    return frame


def as_table(table: str, frame: pl.DataFrame) -> pa.Table:
    """One of the recording's tables of integers. Arrow's own cast is slow to import."""
    kinds = {name: getattr(pl, kind.title()) for name, kind in TABLES[table].items()}
    if missing := kinds.keys() - frame.columns:
        frame = frame.with_columns(**dict.fromkeys(missing, NONE))
    return pl.DataFrame([frame[name].cast(kind) for name, kind in kinds.items()]).to_arrow()


def _nanoseconds(micros: bytes) -> pl.Series:
    """Exact, unlike a float; null for what is not a time."""
    if not micros:
        return pl.Series("start_ns", [None], pl.Int64)
    text = pl.Series("start_ns", [micros.replace(b'"', b"").decode(errors="replace")])
    nanos = pl.col("start_ns").str.split("\0").explode().cast(pl.Decimal(19, 3), strict=False)
    nanos = nanos.to_physical().cast(pl.Int64, strict=False)
    found = text.to_frame().select(nanos).to_series()
    sane = found.is_between(-(2**61), 2**61)
    return found if sane.all() else found.set(~sane.fill_null(False), None)
