"""Reads a recording, including one that is damaged or still being written."""

import zlib
from pathlib import Path

import msgspec
import pyarrow as pa

from torchblame.errors import TorchblameError
from torchblame.store.layout import META_FILE, TABLE_SUFFIX, WRITES_FILE
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import FORMAT_VERSION, TABLES
from torchblame.store.tables import Process, batch_from_rows, empty_table

# For each table, the length and CRC-32 of what one write added to it.
_WRITE = msgspec.json.Decoder(dict[str, tuple[int, int]])


class _Versioned(msgspec.Struct):
    format: int


def read_meta(folder: Path) -> ProcessMeta:
    path = folder / META_FILE
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_Versioned).format
        if version > FORMAT_VERSION:
            raise TorchblameError(
                "recording-too-new",
                f"{folder.parent} uses format {version}; this version reads format "
                f"{FORMAT_VERSION}. Upgrade torchblame to open it.",
            )
        return msgspec.json.decode(data, type=ProcessMeta)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise TorchblameError(
            "recording-damaged",
            f"cannot read {path}: {error}. Copy the recording again, or move the folder "
            f"{folder.name} out of it to report on its other processes.",
        ) from error


def read_process(folder: Path) -> Process:
    """Everything up to the first write that is missing or fails its checksum."""
    meta = read_meta(folder)
    # The log before the tables: a running job has then already written all that it lists.
    log = _read(folder / WRITES_FILE).split(b"\n")[:-1]
    files = {table: memoryview(_read(folder / f"{table}{TABLE_SUFFIX}")) for table in TABLES}
    sizes, sound_writes = _sound_sizes(log, files)
    damaged = sound_writes < max(len(log), meta.writes)
    if damaged and not sizes["steps"] and meta.role == "main":
        raise TorchblameError(
            "recording-damaged",
            f"{folder} is damaged before its first step. Copy the recording again, or move that "
            "folder out of it to report on its other processes.",
        )
    tables = {table: _decode(table, files[table][: sizes[table]]) for table in TABLES}
    if damaged:
        meta.complete = False
        message = (
            f"{folder} is damaged; the figures cover what was written before the damage. "
            "Copy the recording again, or record again."
        )
        note = pa.Table.from_batches([batch_from_rows("notes", [("recording-damaged", message)])])
        tables["notes"] = pa.concat_tables([tables["notes"], note])
    return Process(meta, tables)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise TorchblameError(
            "recording-unreadable", f"cannot read {path}: {error.strerror}. Check its permissions."
        ) from error


def _sound_sizes(log: list[bytes], files: dict[str, memoryview]) -> tuple[dict[str, int], int]:
    """How much of each file the sound writes cover, and how many those are."""
    sizes = dict.fromkeys(TABLES, 0)
    for count, line in enumerate(log):
        try:
            pieces = _WRITE.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return sizes, count
        for table, (length, checksum) in pieces.items():
            piece = files[table][sizes[table] :][:length] if table in files else None
            if piece is None or len(piece) != length or zlib.crc32(piece) != checksum:
                return sizes, count
        sizes.update({table: sizes[table] + length for table, (length, _) in pieces.items()})
    return sizes, len(log)


def _decode(table: str, data: memoryview) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all() if data else empty_table(table)
