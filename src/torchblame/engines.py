"""Reduces each rank of a set of traces on its own: here, in a process pool, or on Ray."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

from torchblame.errors import TorchblameError
from torchblame.importers import TraceGroup, find_traces, read_group
from torchblame.importers.slices import slices
from torchblame.importers.source import Progress
from torchblame.store.tables import Process

T = TypeVar("T")
Engine = Literal["serial", "process", "ray"]

# Below this much JSON, starting workers takes longer than they save.
POOL_BYTES = 100 << 20
BAR_BYTES = 50 << 20
RANK_BYTES = 8 << 20  # analysing a rank, however small, takes as long as reading this much
GZIP_RATIO = 15
MAX_WORKERS = 16


class _Outcome(NamedTuple, Generic[T]):
    results: list[T]
    ranks: list[int]


def reduce_traces(
    paths: Sequence[Path],
    reduce: Callable[[Process, list[Process]], T],
    engine: Engine = "serial",
    rank: int | None = None,
) -> list[T]:
    """`reduce` of each process and its workers, by rank. Other engines need it to be picklable."""
    groups = find_traces(paths)
    if rank is not None and any(group.rank == rank for group in groups):
        groups = [group for group in groups if group.rank == rank]
    work = sum(map(_work, groups))
    workers = min(len(groups), _cores(), MAX_WORKERS)
    with _progress_bar(sum(group.size for group in groups), work >= BAR_BYTES) as advance:
        if engine == "ray":
            from torchblame.ray_engine import map_on_ray

            outcomes = map_on_ray(_reduce_group, groups, (reduce, rank), advance)
        elif engine == "process" and workers > 1 and work >= POOL_BYTES:
            outcomes = _in_pool(groups, reduce, rank, workers, advance)
        else:
            outcomes = [_reduce_group(group, reduce, rank, advance) for group in groups]
    results = [result for outcome in outcomes for result in outcome.results]
    if not results:
        ranks = sorted({found for outcome in outcomes for found in outcome.ranks})
        shown = ", ".join(map(str, ranks)) if len(ranks) < 9 else f"{ranks[0]} to {ranks[-1]}"
        raise TorchblameError(
            "no-such-rank", f"there is no rank {rank} in these traces. Choose from: {shown}."
        )
    return results


def _reduce_group(
    group: TraceGroup,
    reduce: Callable[[Process, list[Process]], T],
    rank: int | None,
    progress: Progress | None = None,
) -> _Outcome[T]:
    processes = read_group(group, progress)
    mains = [process for process in processes if process.meta.role == "main"]
    results = [
        reduce(part, [worker for worker in processes if worker.meta.parent == main.meta.id])
        for main in mains
        if rank in (None, main.meta.rank or 0)
        for part in slices(main)
    ]
    return _Outcome(results, [main.meta.rank or 0 for main in mains])


def _in_pool(
    groups: list[TraceGroup],
    reduce: Callable[[Process, list[Process]], T],
    rank: int | None,
    workers: int,
    advance: Progress,
) -> list[_Outcome[T]]:
    context = multiprocessing.get_context("spawn")  # Polars' threads don't survive a fork
    with _polars_threads(_cores() // workers), ProcessPoolExecutor(workers, context) as pool:
        futures = {pool.submit(_reduce_group, group, reduce, rank): group for group in groups}
        try:
            for future in as_completed(futures):
                future.result()
                advance(futures[future].size)
        except BrokenExecutor as error:
            raise TorchblameError(
                "worker-died",
                "a process that was reading traces died, probably for want of memory. "
                "Report on one rank at a time with --rank.",
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


@contextlib.contextmanager
def _polars_threads(count: int) -> Iterator[None]:
    """For the processes started meanwhile, each of which would otherwise take every core."""
    if "POLARS_MAX_THREADS" in os.environ:
        yield
        return
    os.environ["POLARS_MAX_THREADS"] = str(count)
    try:
        yield
    finally:
        del os.environ["POLARS_MAX_THREADS"]


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _work(group: TraceGroup) -> int:
    packed = group.files[0].suffix == ".gz"
    return RANK_BYTES + group.size * (GZIP_RATIO if packed else 1)


@contextlib.contextmanager
def _progress_bar(total: int, wanted: bool) -> Iterator[Progress]:
    if not (wanted and sys.stderr.isatty()):
        yield lambda size: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("Reading traces"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)
