"""The `groups` and `collectives` tables of a trace."""

import json
from typing import Any

import polars as pl

from torchblame.importers.events import Args, Header
from torchblame.importers.inputs import lookup
from torchblame.importers.numbers import natural, wholes
from torchblame.importers.vocabulary import Vocabulary
from torchblame.store.dtypes import ELEMENT_BYTES, dtype_of
from torchblame.store.schema import NONE

# torch records these like collectives, but nothing passes between the ranks.
NOT_COLLECTIVES = ("wait", "init")
_BACKENDS = ("nccl", "gloo", "xccl", "mpi", "ucc")
_MOST_RANKS = 1 << 20


def collective_row(args: Args, words: Vocabulary) -> tuple[int, ...]:
    """`name`, `group`, `sequence`, `peer` and `bytes`."""
    group = args.group_id if args.group is None else args.group
    size = ELEMENT_BYTES.get(dtype_of(args.element_type))
    return (
        words.names[args.collective],
        NONE if group is None else words.names[_group_name(group)],
        args.collective_number,
        max(args.source_rank, args.target_rank),
        args.elements * size if size and args.elements >= 0 else NONE,
    )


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
            rows.append((_group_name(group.get("pg_name")), backend, json.dumps(ranks)))
    return rows


def _group_name(spelled: object) -> str:
    number = natural(spelled) if isinstance(spelled, float) else None
    return str(spelled if number is None else number)
