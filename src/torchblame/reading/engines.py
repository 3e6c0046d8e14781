"""Reduces each rank of a set of traces on its own: here, in a process pool, or on Ray."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

from torchblame import progress
from torchblame.errors import TorchblameError
from torchblame.importers.discovery import TraceGroup, find_traces
from torchblame.importers.kineto import read_group
from torchblame.importers.pool import count_cores, results_from_pool
from torchblame.store.tables import Process

T = TypeVar("T")
Engine = Literal["serial", "process", "ray"]

# Below this much JSON, starting workers takes longer than they save.
POOL_BYTES = 100 << 20
RANK_BYTES = 8 << 20  # analysing a rank, however small, takes as long as reading this much
GZIP_RATIO = 15
MAX_WORKERS = 16
_PARSING_SHARE = 0.6  # of the time that a trace takes; analysing it is the rest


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
    cores = count_cores() if engine == "process" else 1
    workers = min(len(groups), cores, MAX_WORKERS)
    advance = progress.counter(sum(group.size for group in groups))
    if engine == "ray":
        from torchblame.reading.ray_engine import map_on_ray

        outcomes = map_on_ray(_reduce_group, groups, (reduce, rank), advance)
    elif workers > 1 and work >= POOL_BYTES:
        calls = [(group, reduce, rank) for group in groups]
        outcomes = []
        with results_from_pool(_reduce_group, calls, workers) as done:
            for outcome, group in zip(done, groups, strict=True):
                outcomes.append(outcome)
                advance(group.size)
    else:
        outcomes = [_reduce_group(one, reduce, rank, cores) for one in progress.each(groups, _work)]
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
    cores: int = 1,
) -> _Outcome[T]:
    with progress.part(0, _PARSING_SHARE):
        processes = read_group(group, progress.counter(group.size), cores)
    mains = [process for process in processes if process.meta.role == "main"]
    with progress.part(_PARSING_SHARE, 1):
        results = [
            reduce(main, [worker for worker in processes if worker.meta.parent == main.meta.id])
            for main in progress.each(mains)
            if rank in (None, main.meta.rank or 0)
        ]
    return _Outcome(results, [main.meta.rank or 0 for main in mains])


def _work(group: TraceGroup) -> int:
    packed = group.files[0].suffix == ".gz"
    return RANK_BYTES + group.size * (GZIP_RATIO if packed else 1)
