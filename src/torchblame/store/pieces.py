"""One table's file, which is an Arrow stream made of the pieces that writes added to it."""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchblame.errors import TorchblameError
from torchblame.store.source import CHUNK_ROWS, Extent, extent_of, joined
from torchblame.store.tables import conformed, empty_table


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """A file that is not there reads as an empty one."""
    try:
        with open(path if path.exists() else os.devnull, "rb") as file:
            yield file
    except OSError as error:
        raise TorchblameError(
            "recording-unreadable", f"cannot read {path}: {error.strerror}. Check its permissions."
        ) from error


def checksum(data: bytes, index: Sequence[int]) -> int:
    """Covers what the log says of the piece too: a wrong time there would hide rows."""
    return zlib.crc32(",".join(map(str, index)).encode(), zlib.crc32(data))


class TableFile:
    def __init__(self, table: str, path: Path, pieces: Sequence[Sequence[int]]) -> None:
        """Each piece is as in the log: length, CRC-32, and perhaps rows, first time and span."""
        self._table, self._path, self._pieces = table, path, pieces

    def count_sound(self) -> int:
        """How many pieces come before the first that is cut short or fails its checksum."""
        if self._pieces:
            with opened(self._path) as file:
                left = os.fstat(file.fileno()).st_size
                for count, (length, expected, *index) in enumerate(self._pieces):
                    left -= length
                    if length < 0 or left < 0 or checksum(file.read(length), index) != expected:
                        return count
        return len(self._pieces)

    def read(self) -> pa.Table:
        if not self._pieces:
            return empty_table(self._table)
        with opened(self._path) as file:
            rows = self._stream(file, 0, len(self._pieces)).read_all()
        return conformed(self._table, rows.combine_chunks())

    def extent(self) -> Extent:
        return joined([Extent(*row) for row in self._index.tolist()])

    def chunks(self, start_ns: int, end_ns: int) -> Iterator[pa.Table]:
        rows, first, last = self._index.T
        wanted = np.flatnonzero((first <= end_ns) & (last >= start_ns))
        if not len(wanted):
            return
        # A worker writes a piece for each batch, so neighbours are read together.
        chunk = np.cumsum(rows[wanted]) // CHUNK_ROWS
        breaks = np.flatnonzero((np.diff(wanted) > 1) | (np.diff(chunk) > 0)) + 1
        with opened(self._path) as file:
            for run in np.split(wanted, breaks):
                stream = self._stream(file, run[0], run[-1] + 1)
                if rows[run].sum() <= 2 * CHUNK_ROWS:
                    yield conformed(self._table, stream.read_all().combine_chunks())
                else:
                    yield from (conformed(self._table, pa.Table.from_batches([b])) for b in stream)

    def probes(self, every: int) -> NDArray[np.int64]:
        """As if each piece's rows were spread evenly over its time."""
        rows, first, last = self._index.T
        ends = np.cumsum(rows)
        wanted = np.arange(0, rows.sum(), every)
        piece = np.searchsorted(ends, wanted, "right")
        share = 1 - (ends[piece] - wanted) / rows[piece]
        times: NDArray[np.int64] = first[piece] + ((last - first)[piece] * share).astype(np.int64)
        return times

    @functools.cached_property
    def _offsets(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(piece[0] for piece in self._pieces)])

    @functools.cached_property
    def _index(self) -> NDArray[np.int64]:
        """Each piece's `Extent`. Where the log lacks it, the piece is measured."""
        extents = []
        with opened(self._path) as file:
            for number, piece in enumerate(self._pieces):
                if len(piece) >= 5:
                    extents.append((piece[2], piece[3], piece[3] + piece[4]))
                else:
                    batches = self._stream(file, number, number + 1)
                    extents.append(joined([extent_of(self._table, [b]) for b in batches]))
        return np.array(extents, dtype=np.int64).reshape(-1, 3)

    def _stream(self, file: BinaryIO, first: int, last: int) -> pa.RecordBatchReader:
        """The stream's opening message, which is its schema, makes any run of pieces a stream."""
        opening = b""
        if first:
            file.seek(0)
            opening = file.read(8)
            opening += file.read(int.from_bytes(opening[4:], "little"))
        file.seek(self._offsets[first])
        data = opening + file.read(self._offsets[last] - self._offsets[first])
        return pa.ipc.open_stream(pa.py_buffer(data))
