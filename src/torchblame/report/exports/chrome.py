"""Chrome trace JSON: one file for Perfetto, or one for each rank for TensorBoard."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import msgspec

from torchblame._version import __version__
from torchblame.analysis.model.stages import Linked
from torchblame.analysis.time.timeline import process_label
from torchblame.report.exports.trace_events import ProcessEvents
from torchblame.report.exports.trace_tracks import Tracks
from torchblame.report.output import write_chunks
from torchblame.store.meta import ProcessMeta
from torchblame.store.migration import FORMAT_VERSION

# What to add to a process's times to get Unix time.
Clock = Callable[[ProcessMeta], int]

_TENSORBOARD_FILE = re.compile(r"\.pt\.trace\.json(\.gz)?$")


def write_perfetto(
    processes: Iterable[Linked], metas: list[ProcessMeta], clock: Clock, target: Path
) -> None:
    """`processes` come as `Run.processes` gives them, and `metas` are theirs."""
    tensorboard = _TENSORBOARD_FILE.search(target.name) is not None
    write_chunks(_trace(processes, metas, clock, tensorboard), target)


def write_tensorboard(
    processes: Iterable[Linked], metas: list[ProcessMeta], clock: Clock, target: Path
) -> None:
    """Into the folder `target`, unless that is itself named like one of the plugin's files."""
    if _TENSORBOARD_FILE.search(target.name):
        return write_perfetto(processes, metas, clock, target)
    for main_id, family in groupby(processes, lambda linked: linked.meta.parent or linked.meta.id):
        main = next(meta for meta in metas if meta.id == main_id)
        host = re.sub(r"[^\w-]", "-", main.host) or "host"
        worker = f"{host}_{main.pid}" if main.rank is None else f"rank_{main.rank}"
        # The plugin compares the ranks that share this number, so it can't be each one's own time.
        restarts = list({m.id: m for m in metas if m.role == "main" and m.rank == main.rank})
        span = (clock(metas[0]) + metas[0].start_ns) // 10**6 + restarts.index(main_id)
        path = target / f"{worker}.{max(span, 0)}.pt.trace.json"
        workers = [meta for meta in metas if meta.parent == main_id]
        write_chunks(_trace(family, [main, *workers], clock, tensorboard=True), path)
    return None


def _trace(
    processes: Iterable[Linked], metas: list[ProcessMeta], clock: Clock, tensorboard: bool
) -> Iterator[bytes]:
    base_ns = max(min(clock(meta) + meta.start_ns for meta in metas), 0)
    ranks = {meta.id: meta.rank for meta in metas if meta.role == "main"}
    tracks = Tracks(
        {meta.id: process_label(meta, ranks.get(meta.parent or meta.id)) for meta in metas}
    )
    chunks = chain.from_iterable(
        ProcessEvents(linked, clock(linked.meta) - base_ns, tracks, tensorboard).all()
        for linked in processes
    )
    header = _header(metas[0], base_ns, one_rank=len(set(ranks.values())) == 1)
    yield msgspec.json.encode(header)[:-1] + b',"traceEvents":['
    yield next(chunks, b"").removeprefix(b",")
    yield from chunks
    yield from tracks.names()
    yield b"\n]}\n"


def _header(main: ProcessMeta, base_ns: int, one_rank: bool) -> dict[str, Any]:
    gpus = [(re.fullmatch(r"cuda:(\d+)", device), name) for device, name in main.devices.items()]
    header: dict[str, Any] = {
        # First, so that our importer knows the file from its first bytes.
        "torchblame": {"format": FORMAT_VERSION, "version": __version__},
        "schemaVersion": 1,
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": base_ns,
        "deviceProperties": [{"id": int(gpu[1]), "name": name} for gpu, name in gpus if gpu],
    }
    if one_rank and main.rank is not None:
        header["distributedInfo"] = {"rank": main.rank, "world_size": main.world_size}
    return header
