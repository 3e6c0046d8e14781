"""Reads a recording, including one that is damaged or still being written.

Tables and columns that this version doesn't know are passed over, and those that a recording lacks
are filled in, so adding one needs no new format.
"""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchblame.errors import TorchblameError
from torchblame.store.credentials import masked_meta, masked_rows
from torchblame.store.layout import META_FILE, TABLE_SUFFIX, WRITES_FILE
from torchblame.store.live import meta_from_heartbeat
from torchblame.store.meta import ProcessMeta
from torchblame.store.migration import FORMAT_VERSION, upgraded
from torchblame.store.pieces import TableFile, opened
from torchblame.store.schema import TABLES
from torchblame.store.source import EVENT_TABLES, Extent, whole
from torchblame.store.tables import Process, batch_from_rows, empty_table

_Number = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
_WRITE = msgspec.json.Decoder(dict[str, Annotated[tuple[_Number, ...], msgspec.Meta(min_length=2)]])


class _Versioned(msgspec.Struct):
    format: int


def read_meta(folder: Path) -> ProcessMeta:
    path = folder / META_FILE
    if not os.path.lexists(path) and (early := meta_from_heartbeat(folder)):
        return early
    try:
        description = msgspec.json.decode(path.read_bytes())
        version = msgspec.convert(description, _Versioned).format
        if version > FORMAT_VERSION:
            raise TorchblameError(
                "recording-too-new",
                f"{folder.parent} uses format {version}; this version reads format "
                f"{FORMAT_VERSION}. Upgrade torchblame to open it.",
            )
        meta = msgspec.convert(upgraded(description), ProcessMeta)
        return meta if meta.masked else masked_meta(meta)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise TorchblameError(
            "recording-damaged",
            f"cannot read {path}: {error}. Copy the recording again, or move the folder "
            f"{folder.name} out of it to report on its other processes.",
        ) from error


def read_process(folder: Path) -> Process:
    """All of it at once. `Stored` needs far less memory."""
    return whole(Stored(folder))


class Stored:
    """The `Source` of a process's folder, up to the first write that is missing or damaged."""

    def __init__(self, folder: Path) -> None:
        meta = read_meta(folder)
        self._files, sound_writes, logged_writes = _sound_files(folder)
        tables = {
            table: empty_table(table) if table in EVENT_TABLES else file.read()
            for table, file in self._files.items()
        }
        if not meta.masked:
            tables = {table: masked_rows(table, rows) for table, rows in tables.items()}
        self.outline = Process(meta, tables)
        if sound_writes < max(logged_writes, meta.writes):
            _mark_damaged(folder, self.outline)

    def extent(self, table: str) -> Extent:
        return self._files[table].extent()

    def chunks(self, table: str, start_ns: int, end_ns: int) -> Iterator[pa.Table]:
        return self._files[table].chunks(start_ns, end_ns)

    def probes(self, table: str, every: int) -> NDArray[np.int64]:
        return self._files[table].probes(every)


def _sound_files(folder: Path) -> tuple[dict[str, TableFile], int, int]:
    """The tables as far as the sound writes go, how many those are, and how many were logged."""
    # The log before the tables: a running job has then already written all that it lists.
    with opened(folder / WRITES_FILE) as file:
        log = file.read().split(b"\n")[:-1]
    pieces: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    writes: dict[str, list[int]] = defaultdict(list)
    sound = len(log)
    for number, line in enumerate(log):
        write = _decode(line)
        # A name with no file is a damaged name, not a later version's table.
        new = [table for table in write or () if table not in pieces and table not in TABLES]
        if write is None or not all(os.path.isfile(_path(folder, table)) for table in new):
            sound = number
            break
        for table, piece in write.items():
            pieces[table].append(piece)
            writes[table].append(number)

    def file_of(table: str) -> TableFile:
        count = bisect_left(writes[table], sound)
        return TableFile(table, _path(folder, table), pieces[table][:count])

    for table in TABLES:
        count = file_of(table).count_sound()
        sound = min([sound, *writes[table][count : count + 1]])
    return {table: file_of(table) for table in TABLES}, sound, len(log)


def _decode(line: bytes) -> dict[str, tuple[int, ...]] | None:
    try:
        return _WRITE.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _path(folder: Path, table: str) -> Path:
    return folder / f"{table}{TABLE_SUFFIX}"


def _mark_damaged(folder: Path, process: Process) -> None:
    if not process.tables["steps"].num_rows and process.meta.role == "main":
        raise TorchblameError(
            "recording-damaged",
            f"{folder} is damaged before its first step. Copy the recording again, or move that "
            "folder out of it to report on its other processes.",
        )
    process.meta.complete = False
    message = (
        f"{folder} is damaged; the figures cover what was written before the damage. "
        "Copy the recording again, or record again."
    )
    note = pa.Table.from_batches([batch_from_rows("notes", [("recording-damaged", message)])])
    process.tables["notes"] = pa.concat_tables([process.tables["notes"], note])
