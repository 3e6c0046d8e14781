"""Masks the credentials in a process's tables and description, when writing and when reading."""

import functools
import itertools
from typing import TypeVar

import msgspec
import pyarrow as pa

from torchblame.masking import mask_arguments, mask_source, mask_text
from torchblame.store.meta import ProcessMeta
from torchblame.store.tables import batch_from_columns

Rows = TypeVar("Rows", pa.Table, pa.RecordBatch)

# The columns that may hold the user's own words.
_FREE_TEXT = {
    "sources": "text",
    "names": "text",
    "threads": "name",
    "notes": "message",
    "ooms": "message",
    "compiles": "reason",
}
_PUBLIC_PACKAGES = ("stdlib", "torch", "torchblame")

# Every rank and worker has the same files.
_masked_source = functools.lru_cache(512)(mask_source)


def masked_meta(meta: ProcessMeta) -> ProcessMeta:
    error = meta.error and mask_text(meta.error)
    return msgspec.structs.replace(meta, argv=mask_arguments(meta.argv), error=error)


def masked_rows(table: str, rows: Rows) -> Rows:
    """`rows` has the schema's columns, in its order."""
    if table not in _FREE_TEXT or not rows.num_rows:
        return rows
    column = _FREE_TEXT[table]
    texts = [text or "" for text in rows.column(column).to_pylist()]
    if table == "sources":
        packages = rows.column("package").to_pylist()
        masked = [
            text if package in _PUBLIC_PACKAGES else _masked_source(text)
            for text, package in zip(texts, packages, strict=True)
        ]
    else:
        masked = _masked_together(texts)
    if masked == texts:
        return rows
    batch = batch_from_columns(table, list({**rows.to_pydict(), column: masked}.values()))
    return pa.Table.from_batches([batch]) if isinstance(rows, pa.Table) else batch


def _masked_together(texts: list[str]) -> list[str]:
    """One pass over many short texts, which masking leaves where they were."""
    joined = mask_text("\n".join(texts))
    starts = itertools.accumulate((len(text) + 1 for text in texts), initial=0)
    return [joined[start : start + len(text)] for start, text in zip(starts, texts, strict=False)]
