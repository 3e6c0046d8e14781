"""A process whose events are read a stretch of time at once, from its folder or from memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchblame.store.tables import Process, empty_table

# The tables that grow with every operator, and the column that says when. All others are read
# whole. A row with a `dur_ns` lasts that long; the rest are instants.
EVENT_TABLES = {
    **dict.fromkeys(("ops", "samples", "launches", "kernels", "waits"), "start_ns"),
    **dict.fromkeys(
        ("module_calls", "launch_sites", "collectives", "allocs", "storages"), "time_ns"
    ),
}
EARLIEST_NS, LATEST_NS = -(2**62), 2**62
CHUNK_ROWS = 1 << 16


class Extent(NamedTuple):
    """How many rows there are, when the first begins, and when the last ends."""

    rows: int
    first_ns: int
    last_ns: int


class Source(Protocol):
    @property
    def outline(self) -> Process:
        """The process with its `EVENT_TABLES` empty."""

    def extent(self, table: str) -> Extent: ...

    def chunks(self, table: str, start_ns: int, end_ns: int) -> Iterator[pa.Table]:
        """In stored order, every row that touches these times, among some that don't."""

    def probes(self, table: str, every: int) -> NDArray[np.int64]:
        """About when every so many rows happen, to judge what a stretch would hold."""


def extent_of(table: str, batches: Sequence[pa.RecordBatch]) -> Extent:
    found = []
    for batch in batches:
        if batch.num_rows:
            start = end = _times(batch, EVENT_TABLES[table])
            if "dur_ns" in batch.schema.names:
                end = start + np.maximum(_times(batch, "dur_ns"), 0)
            found.append(Extent(batch.num_rows, int(start.min()), int(end.max())))
    return joined(found)


def joined(extents: Sequence[Extent]) -> Extent:
    return Extent(
        sum(extent.rows for extent in extents),
        min((extent.first_ns for extent in extents), default=LATEST_NS),
        max((extent.last_ns for extent in extents), default=EARLIEST_NS),
    )


def _times(batch: pa.RecordBatch, name: str) -> NDArray[np.int64]:
    # `to_numpy` would import pandas into the training process.
    column = batch.column(name)
    return np.frombuffer(column.buffers()[1], np.int64, len(column), column.offset * 8)


def whole_table(source: Source, table: str) -> pa.Table:
    chunks = list(source.chunks(table, EARLIEST_NS, LATEST_NS))
    return pa.concat_tables(chunks).combine_chunks() if chunks else source.outline.tables[table]


def whole(source: Source) -> Process:
    events = {table: whole_table(source, table) for table in EVENT_TABLES}
    return Process(source.outline.meta, source.outline.tables | events)


class InMemory:
    """The `Source` of a process that is loaded already, such as an imported trace."""

    def __init__(self, process: Process) -> None:
        empty = {table: empty_table(table) for table in EVENT_TABLES}
        self.outline = Process(process.meta, process.tables | empty)
        self._batches = {
            table: [
                (extent_of(table, [batch]), batch)
                for batch in process.tables[table].to_batches(CHUNK_ROWS)
                if batch.num_rows
            ]
            for table in EVENT_TABLES
        }

    def extent(self, table: str) -> Extent:
        return joined([extent for extent, _ in self._batches[table]])

    def chunks(self, table: str, start_ns: int, end_ns: int) -> Iterator[pa.Table]:
        for extent, batch in self._batches[table]:
            if extent.first_ns <= end_ns and extent.last_ns >= start_ns:
                yield pa.Table.from_batches([batch])

    def probes(self, table: str, every: int) -> NDArray[np.int64]:
        times = [_times(batch, EVENT_TABLES[table])[::every] for _, batch in self._batches[table]]
        return np.concatenate([np.zeros(0, np.int64), *times])
