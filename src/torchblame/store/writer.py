"""Appends one process's tables to its folder."""

import errno
import functools
import io
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa

from torchblame.store.credentials import masked_meta, masked_rows
from torchblame.store.layout import META_FILE, TABLE_SUFFIX, WRITES_FILE
from torchblame.store.meta import ProcessMeta
from torchblame.store.pieces import checksum
from torchblame.store.schema import TABLES
from torchblame.store.source import CHUNK_ROWS, EVENT_TABLES, Extent, extent_of
from torchblame.store.tables import arrow_schema

_EVERYONE = 0o666


class _Stream:
    """One table's Arrow stream, handed out in pieces."""

    def __init__(self, table: str) -> None:
        self._piece = io.BytesIO()
        # Each of Arrow's many small writes to a Python object would take the GIL from the loop.
        self._buffered = pa.output_stream(self._piece, buffer_size=64 << 10)
        options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
        self._writer = pa.ipc.new_stream(self._buffered, arrow_schema(table), options=options)

    def encode(self, batches: Sequence[pa.RecordBatch]) -> bytes:
        for batch in batches:
            for row in range(0, batch.num_rows, CHUNK_ROWS):  # a reader decodes a batch whole
                self._writer.write_batch(batch.slice(row, CHUNK_ROWS))
        self._buffered.flush()
        data = self._piece.getvalue()
        self._piece.seek(0)
        self._piece.truncate()
        return data


class Piece(NamedTuple):
    """What one write adds to one table."""

    data: bytes
    extent: Extent | None  # of events, so that a reader can pass over the piece

    def log_entry(self) -> list[int]:
        index = []
        if self.extent:
            rows, first_ns, last_ns = self.extent
            index = [rows, first_ns, last_ns - first_ns]
        return [len(self.data), checksum(self.data, index), *index]


class ProcessWriter:
    """Encoding and writing are apart, so that a fork need never wait for a slow disk.

    No file stays open: a forked child inherits nothing that it could flush or close.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.bytes_written = 0
        self._streams: dict[str, _Stream] = {}
        self._writes = 0
        self._written_meta = b""
        self._mode = self._mode_on_disk = _EVERYONE

    def restrict(self, mode: int) -> None:
        """From the next write on, no file here is open to anyone whom `mode` doesn't let read."""
        for readers, access in ((stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)):
            if not mode & readers:
                self._mode &= ~access

    def encode(self, batches: Mapping[str, Sequence[pa.RecordBatch]]) -> dict[str, Piece]:
        encoded = {}
        for table in TABLES:
            filled = [
                masked_rows(table, batch) for batch in batches.get(table, ()) if batch.num_rows
            ]
            if filled:
                if table not in self._streams:
                    self._streams[table] = _Stream(table)
                extent = extent_of(table, filled) if table in EVENT_TABLES else None
                encoded[table] = Piece(self._streams[table].encode(filled), extent)
        return encoded

    def write(self, encoded: Mapping[str, Piece], meta: ProcessMeta) -> None:
        meta = msgspec.structs.replace(masked_meta(meta), mode=self._mode, masked=True)
        if not self._written_meta:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._write_meta(msgspec.structs.replace(meta, complete=False))
        if self._mode != self._mode_on_disk:
            self._narrow_files(meta)
        for table, piece in encoded.items():
            self._put(f"{table}{TABLE_SUFFIX}", "ab", piece.data)
            self.bytes_written += len(piece.data)
        if encoded:
            # The write counts once this line is there, so a reader never sees half of one.
            entries = {table: piece.log_entry() for table, piece in encoded.items()}
            self._put(WRITES_FILE, "ab", msgspec.json.encode(entries) + b"\n")
            self._writes += 1
        self._write_meta(
            msgspec.structs.replace(meta, writes=self._writes) if meta.complete else meta
        )

    def _narrow_files(self, meta: ProcessMeta) -> None:
        """Before the data that asks for it is written."""
        for path in self.folder.iterdir():
            try:
                path.chmod(stat.S_IMODE(path.stat().st_mode) & meta.mode)
            except OSError as error:
                # Another thread's draft may be gone; on some file systems, the mount sets the mode.
                if error.errno not in (errno.ENOENT, errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
        self._write_meta(msgspec.structs.replace(meta, complete=False))
        self._mode_on_disk = meta.mode

    def _put(self, name: str, how: str, data: bytes) -> None:
        opener = functools.partial(os.open, mode=self._mode)
        with open(self.folder / name, how, opener=opener) as file:
            file.write(data)

    def _write_meta(self, meta: ProcessMeta) -> None:
        data = msgspec.json.encode(meta)
        if data != self._written_meta:
            draft = f"{META_FILE}.draft"
            self._put(draft, "wb", data)
            os.replace(self.folder / draft, self.folder / META_FILE)
            self._written_meta = data
