"""Reads back the Chrome traces that `torchblame export` writes.

Beside what every viewer reads, each event has the rest of its stored row in `args.torchblame`,
and metadata events hold the other tables. So lines, modules and workers come back exactly.
"""

from collections import defaultdict
from decimal import Decimal
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa

from torchblame.errors import TorchblameError
from torchblame.importers.discovery import TraceGroup
from torchblame.importers.parsing.events import Event
from torchblame.importers.parsing.numbers import whole
from torchblame.importers.parsing.scanner import Scanner, not_a_trace
from torchblame.importers.parsing.source import Progress
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import TABLES
from torchblame.store.tables import Process, arrow_schema, batch_from_rows

_TABLE_OF_CATEGORY = {
    **dict.fromkeys(("cpu_op", "worker_op"), "ops"),
    "cpu_instant_event": "allocs",
    **dict.fromkeys(("cuda_runtime", "Runtime"), "launches"),
    **dict.fromkeys(("kernel", "gpu_memcpy", "gpu_memset"), "kernels"),
}
_FIRST_TIME = {
    table: [column.endswith("_ns") for column in TABLES[table]].index(True)
    for table in _TABLE_OF_CATEGORY.values()
}
_PACK_ROWS = 50_000


class _Note(msgspec.Struct):
    meta: ProcessMeta | None = None
    pids: list[int] = []
    shift_ns: int = 0
    table: str = ""
    rows: list[list[int | str]] = []


_decode_note = msgspec.json.Decoder(_Note, strict=False).decode
_decode_row = msgspec.json.Decoder(list[int], strict=False).decode


def read_own(group: TraceGroup, progress: Progress | None = None) -> list[Process]:
    """Each main process, followed by its workers. Windows of one process are joined."""
    builders: dict[str, _Builder] = {}
    notes, complete = list(group.notes), True
    for path in group.files:
        scanner = Scanner(path, progress)
        try:
            _read_file(scanner, builders)
        except (msgspec.DecodeError, ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise TorchblameError(
                "trace-damaged", f"{path} was changed after torchblame wrote it. Export it again."
            ) from error
        if not scanner.complete or scanner.dropped:
            message = "is cut short or damaged, so events are missing. Copy or export it again."
            notes.append(("trace-truncated", f"{path.name} {message}"))
            complete = False
    mains = [builder for builder in builders.values() if builder.meta.role == "main"]
    if not mains:
        raise not_a_trace(group.files[0], "it has no operator, kernel or Python event")
    mains[0].add("notes", notes)
    for builder in mains:
        builder.meta.complete &= complete
    return [
        builder.finish()
        for main in mains
        for builder in builders.values()
        if builder is main or builder.meta.parent == main.meta.id
    ]


class _Builder:
    def __init__(self, meta: ProcessMeta) -> None:
        self.meta = msgspec.structs.replace(meta, whole_run=False)  # older exports lack it
        self.parts = 0  # windows in files of their own, or slices of a large trace
        self._batches: dict[str, list[pa.RecordBatch]] = defaultdict(list)

    def add(self, table: str, rows: list[Any]) -> None:
        self._batches[table].append(batch_from_rows(table, rows))

    def finish(self) -> Process:
        tables = {}
        for name in TABLES:
            table = pa.Table.from_batches(self._batches[name], arrow_schema(name))
            # Each part repeats the stacks, and a span or a worker's batch can be in two.
            if self.parts > 1:
                rows = pl.DataFrame(table).unique(maintain_order=True)
                table = rows.to_arrow().cast(table.schema)
            tables[name] = table.combine_chunks()
        return Process(self.meta, tables)


def _read_file(scanner: Scanner, builders: dict[str, _Builder]) -> None:
    owners: dict[object, tuple[_Builder, int]] = {}
    waiting: dict[tuple[_Builder, str], list[list[int]]] = defaultdict(list)
    for events in scanner.batches():
        for event in events:
            if not event.args.own:
                continue
            if event.ph != "M":
                builder, shift_ns = owners[whole(event.pid)]
                table = _TABLE_OF_CATEGORY[event.cat]
                rows = waiting[builder, table]
                rows.append(_row(event, table, shift_ns))
                if len(rows) == _PACK_ROWS:
                    builder.add(table, waiting.pop((builder, table)))
            elif (note := _decode_note(event.args.own)).meta:
                builder = builders.setdefault(note.meta.id, _Builder(note.meta))
                builder.parts += 1
                owners |= dict.fromkeys(note.pids, (builder, note.shift_ns))
            elif note.table in TABLES:
                owners[whole(event.pid)][0].add(note.table, _typed(note.table, note.rows))
    for (builder, table), rows in waiting.items():
        builder.add(table, rows)


def _typed(table: str, rows: list[list[int | str]]) -> list[list[int | str]]:
    """Numbers that a tool has turned into text become numbers again."""
    kinds = [str if kind == "string" else int for kind in TABLES[table].values()]
    return [[kind(value) for kind, value in zip(kinds, row, strict=False)] for row in rows]


def _row(event: Event, table: str, shift_ns: int) -> list[int]:
    times = [round(Decimal(bytes(event.ts).decode().strip('"')) * 1000) - shift_ns]
    if event.ph == "X":
        times.append(round(event.dur * 1000))
    row = _decode_row(event.args.own)
    row[_FIRST_TIME[table] : _FIRST_TIME[table]] = times
    return row
