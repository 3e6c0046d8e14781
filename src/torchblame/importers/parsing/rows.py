"""Gathers events as plain numbers, and packs them a batch at a time."""

from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from torchblame.importers.parsing.events import Event
from torchblame.store.schema import NONE

BATCH_ROWS = 16_384


class Batch(NamedTuple):
    size: int
    integers: dict[str, NDArray[Any]]
    starts: bytes  # microseconds as they were spelled, with a NUL between two
    durations: NDArray[np.float64] | None  # microseconds; instants have none


class Rows:
    def __init__(self, columns: Mapping[str, DTypeLike], instants: bool = False) -> None:
        self._columns, self._instants = columns, instants
        self._integers = array("q")
        self._durations = array("d")
        self._starts: list[bytes] = []
        self._batches: list[Batch] = []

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

    def finish(self) -> list[Batch]:
        self._pack()
        return self._batches

    def _pack(self) -> None:
        table = np.array(self._integers).reshape(-1, len(self._columns))
        integers = {
            name: table[:, place].astype(dtype)
            for place, (name, dtype) in enumerate(self._columns.items())
        }
        durations = None if self._instants else np.array(self._durations)
        self._batches.append(Batch(len(table), integers, b"\0".join(self._starts), durations))
        del self._integers[:], self._durations[:], self._starts[:]
