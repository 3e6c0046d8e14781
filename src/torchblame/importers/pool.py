"""A pool of processes that share the machine's cores."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

from torchblame.errors import TorchblameError

T = TypeVar("T")


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_in_pool(
    function: Callable[..., T],
    calls: Sequence[tuple[Any, ...]],
    workers: int,
    on_done: Callable[[int], None],
) -> list[T]:
    """The results in order; `on_done` gets each call's index. It imports `__main__` again."""
    context = multiprocessing.get_context("spawn")  # Polars' threads don't survive a fork
    # Ctrl-C reaches the whole process group, and should end the workers without a traceback each.
    setup = signal.signal, (signal.SIGINT, signal.SIG_DFL)
    with (
        _polars_threads(max(count_cores() // workers, 1)),
        ProcessPoolExecutor(workers, context, *setup) as pool,
    ):
        futures = {pool.submit(function, *call): index for index, call in enumerate(calls)}
        try:
            for future in as_completed(futures):
                future.result()
                on_done(futures[future])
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
