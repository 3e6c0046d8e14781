"""Gathers events as plain numbers, and packs them into frames a batch at a time."""

from array import array
from collections.abc import Mapping

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import DTypeLike

from torchblame.importers.events import Event
from torchblame.store.schema import NONE, TABLES

BATCH_ROWS = 16_384
MAX_DURATION_US = 3 * 86_400 * 10**6  # no profiling window lasts three days


class Rows:
    """Every row has `start_ns`, `dur_ns` unless it is an instant, and the given integers."""

    def __init__(self, columns: Mapping[str, DTypeLike], instants: bool = False) -> None:
        self.bad_times = 0
        self._columns, self._instants = columns, instants
        self._integers = array("q")
        self._durations = array("d")
        self._starts: list[bytes] = []
        self._frames: list[pl.DataFrame] = []

    def add(self, events: list[Event], integers: list[int]) -> None:
        """`integers` has one event's columns after another's."""
        if not events:
            return
        try:
            self._integers.fromlist(integers)
        except OverflowError:
            self._integers.fromlist([n if abs(n) < 2**63 else NONE for n in integers])
        self._durations.fromlist([event.dur for event in events])
        self._starts.append(b"\0".join([event.ts for event in events]))
        if len(self._durations) >= BATCH_ROWS:
            self._pack()

    def finish(self) -> pl.DataFrame:
        self._pack()
        frames, self._frames = self._frames, []
        return pl.concat(frames, rechunk=False)

    def _pack(self) -> None:
        table = np.array(self._integers).reshape(-1, len(self._columns))
        columns = [
            pl.Series(name, table[:, place].astype(dtype))
            for place, (name, dtype) in enumerate(self._columns.items())
        ]
        starts = _nanoseconds(b"\0".join(self._starts))[: len(table)]
        usable = np.ones(len(table), dtype=bool)
        columns.append(starts)
        if not self._instants:
            micros = np.array(self._durations)
            usable = (micros >= 0) & (micros <= MAX_DURATION_US)
            nanos = np.rint(np.where(usable, micros, 0) * 1000).astype(np.int64)
            columns.append(pl.Series("dur_ns", nanos))
        frame = pl.DataFrame(columns)
        if starts.has_nulls() or not usable.all():
            frame = frame.filter(starts.is_not_null().to_numpy() & usable)
        self.bad_times += len(table) - frame.height
        self._frames.append(frame)
        del self._integers[:], self._durations[:], self._starts[:]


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
