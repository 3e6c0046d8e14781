"""A pool of processes that share the machine's cores."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from torchblame.errors import TorchblameError

T = TypeVar("T")


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextlib.contextmanager
def results_from_pool(
    function: Callable[..., T], calls: Sequence[tuple[Any, ...]], workers: int
) -> Iterator[Iterator[T]]:
    """The calls begin at once, and their results come in order. It may import `__main__` again."""
    # A fork starts far sooner, but Polars' threads don't survive one.
    may_fork = sys.platform == "linux" and "polars" not in sys.modules
    context = multiprocessing.get_context("fork" if may_fork else "spawn")
    # Ctrl-C reaches the whole process group, and should end the workers without a traceback each.
    setup = signal.signal, (signal.SIGINT, signal.SIG_DFL)
    pool = ProcessPoolExecutor(workers, context, *setup)
    try:
        with _polars_threads(max(count_cores() // workers, 1)):
            futures = deque(pool.submit(function, *call) for call in calls)
        yield _in_order(pool, futures)
    finally:
        pool.shutdown(cancel_futures=True)


def _in_order(pool: ProcessPoolExecutor, futures: deque[Future[T]]) -> Iterator[T]:
    try:
        while futures:
            yield futures.popleft().result()
    except BrokenExecutor as error:
        raise TorchblameError(
            "worker-died",
            "a process that was reading traces died, probably for want of memory. "
            "Report on one rank at a time with --rank.",
        ) from error
    pool.shutdown(wait=False)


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
