"""The `groups` and `collectives` tables of a trace."""

import json
from typing import Any

import polars as pl

from torchblame.importers.inputs import lookup
from torchblame.importers.parsing.collectives import group_name
from torchblame.importers.parsing.events import Header
from torchblame.importers.parsing.numbers import natural, wholes
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.store.schema import NONE

_BACKENDS = ("nccl", "gloo", "xccl", "mpi", "ucc")
_MOST_RANKS = 1 << 20


def collective_table(
    described: pl.DataFrame, ranges: pl.DataFrame, words: Vocabulary
) -> pl.DataFrame:
    """Before 2024, and with gloo, there is only a range such as `nccl:all_reduce`."""
    undescribed = [backend for backend in _BACKENDS if backend != "nccl" or described.is_empty()]
    names = [NONE] * len(words.names)
    for number, text in enumerate(list(words.names)):
        backend, _, name = text.partition(":")
        if backend in undescribed and name[:1] not in ("", ":"):
            names[number] = words.names[name.split(" ")[0].replace("all_reduce", "allreduce")]
    bare = ranges.with_columns(name=lookup("name", names)).filter(pl.col("name") != NONE)
    rows = pl.concat([described, bare], how="diagonal_relaxed").fill_null(NONE)
    return rows.with_columns(time_ns=pl.col("start_ns") + pl.col("dur_ns") // 2)


def group_rows(header: Header) -> list[tuple[Any, ...]]:
    listed = header.distributed.get("pg_config")
    rows = []
    for group in listed if isinstance(listed, list) else []:
        if not isinstance(group, dict):
            continue
        ranks, size = wholes(group.get("ranks")), natural(group.get("pg_size"), _MOST_RANKS)
        if not ranks and size and size == header.world_size:
            ranks = list(range(size))
        # "cuda:nccl", or "cpu:gloo,cuda:nccl"
        backend = str(group.get("backend_config") or "").rpartition(":")[2]
        if ranks:
            rows.append((group_name(group.get("pg_name")), backend, json.dumps(ranks)))
    return rows
