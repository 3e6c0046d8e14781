"""Reads a recording, including one that is damaged or still being written."""

from pathlib import Path

import msgspec
import pyarrow as pa

from torchblame.errors import TorchblameError
from torchblame.store.layout import META_FILE, TABLE_SUFFIX
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import FORMAT_VERSION, TABLES
from torchblame.store.tables import Process, arrow_schema, batch_from_rows, empty_table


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
    meta = read_meta(folder)
    tables, damaged = {}, []
    # Against the order of writing: a running job then can't give us a step without its events.
    for table in reversed(TABLES):
        tables[table], whole = _read_table(folder, table)
        if not whole:
            damaged.append(table)
    if damaged and meta.complete:
        meta.complete = False
        message = (
            f"{folder} is damaged ({', '.join(damaged)}); figures cover only what could be read. "
            "Copy the recording again, or record again."
        )
        note = pa.Table.from_batches([batch_from_rows("notes", [("recording-damaged", message)])])
        tables["notes"] = pa.concat_tables([tables["notes"], note])
    return Process(meta, tables)


def _read_table(folder: Path, table: str) -> tuple[pa.Table, bool]:
    path = folder / f"{table}{TABLE_SUFFIX}"
    if not path.exists():
        return empty_table(table), True
    batches, whole = [], True
    try:
        with pa.ipc.open_stream(pa.py_buffer(path.read_bytes())) as stream:
            if stream.schema != arrow_schema(table):
                return empty_table(table), False
            for batch in stream:
                batch.validate(full=True)
                batches.append(batch)
    except (OSError, pa.ArrowException):
        whole = False
    return pa.Table.from_batches(batches, arrow_schema(table)), whole
