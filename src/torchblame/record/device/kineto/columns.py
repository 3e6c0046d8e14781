"""Captured rows, packed as they wait for the writer."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from operator import itemgetter

from torchblame.store.schema import TABLES
from torchblame.store.tables import Column

_TYPE_CODES = {"int8": "b", "int32": "i", "int64": "q"}


class Columns:
    """For tables of integers. Any thread may add."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._batches: deque[tuple[str, list[bytes]]] = deque()

    def add_rows(self, table: str, rows: Sequence[Sequence[int]]) -> None:
        if rows:
            # `zip(*rows)` would make an iterator for each, and set off the garbage collector.
            self.add(table, [map(itemgetter(place), rows) for place in range(len(rows[0]))])

    def add(self, table: str, columns: Iterable[Iterable[int]]) -> None:
        kinds = TABLES[table].values()
        packed = [
            array(_TYPE_CODES[kind], list(column)).tobytes()
            # The last columns may be left off.
            for kind, column in zip(kinds, columns, strict=False)
        ]
        self.total_bytes += sum(map(len, packed))
        self._batches.append((table, packed))

    def take(self) -> dict[str, Sequence[Column]]:
        tables: dict[str, list[list[bytes]]] = {}
        for _ in range(len(self._batches)):
            table, packed = self._batches.popleft()
            tables.setdefault(table, []).append(packed)
        return {
            table: [b"".join(parts) for parts in zip(*batches, strict=True)]
            for table, batches in tables.items()
        }
