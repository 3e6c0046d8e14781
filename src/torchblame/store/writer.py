"""Appends one process's tables to its folder."""

import io
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import pyarrow as pa

from torchblame.store.layout import META_FILE, TABLE_SUFFIX, WRITES_FILE
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import TABLES
from torchblame.store.tables import arrow_schema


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
            self._writer.write_batch(batch)
        self._buffered.flush()
        data = self._piece.getvalue()
        self._piece.seek(0)
        self._piece.truncate()
        return data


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

    def encode(self, batches: Mapping[str, Sequence[pa.RecordBatch]]) -> dict[str, bytes]:
        encoded = {}
        for table in TABLES:
            filled = [batch for batch in batches.get(table, ()) if batch.num_rows]
            if filled:
                if table not in self._streams:
                    self._streams[table] = _Stream(table)
                encoded[table] = self._streams[table].encode(filled)
        return encoded

    def write(self, encoded: Mapping[str, bytes], meta: ProcessMeta) -> None:
        if not self._written_meta:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._write_meta(msgspec.structs.replace(meta, complete=False))
        for table, data in encoded.items():
            with open(self.folder / f"{table}{TABLE_SUFFIX}", "ab") as file:
                file.write(data)
            self.bytes_written += len(data)
        if encoded:
            # The write counts once this line is there, so a reader never sees half of one.
            pieces = {table: (len(data), zlib.crc32(data)) for table, data in encoded.items()}
            with open(self.folder / WRITES_FILE, "ab") as file:
                file.write(msgspec.json.encode(pieces) + b"\n")
            self._writes += 1
        self._write_meta(
            msgspec.structs.replace(meta, writes=self._writes) if meta.complete else meta
        )

    def _write_meta(self, meta: ProcessMeta) -> None:
        data = msgspec.json.encode(meta)
        if data != self._written_meta:
            draft = self.folder / f"{META_FILE}.draft"
            draft.write_bytes(data)
            os.replace(draft, self.folder / META_FILE)
            self._written_meta = data
