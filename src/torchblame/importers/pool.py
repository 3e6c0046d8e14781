"""A pool of processes that share the machine's cores.

Each has a pipe of its own. The standard library's pools share one, and wait for ever if a process
dies halfway through a result.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from multiprocessing.connection import Connection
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
    context: Any = multiprocessing.get_context("fork" if may_fork else "spawn")
    pipes = []
    with contextlib.ExitStack() as ending:
        with _polars_threads(max(count_cores() // workers, 1)):
            for first in range(workers):
                near, far = context.Pipe(duplex=False)
                pipes.append(ending.enter_context(near))
                job = pickle.dumps((function, calls[first::workers]))
                process = context.Process(target=_work, args=(job, far), daemon=True)
                with far:
                    process.start()
                ending.callback(process.join)
                ending.callback(process.kill)
        yield map(_next_result, islice(cycle(pipes), len(calls)))


def _next_result(pipe: Connection) -> Any:
    try:
        result, error = pipe.recv()
    except (EOFError, OSError) as broken:
        raise TorchblameError(
            "worker-died",
            "a process that was reading traces died, probably for want of memory. "
            "Report on one rank at a time with --rank.",
        ) from broken
    if error:
        raise error
    return result


def _work(job: bytes, pipe: Connection) -> None:
    # Ctrl-C reaches the whole process group, and the parent then ends us. So this comes before
    # the slow imports that unpickling the job brings.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    function, calls = pickle.loads(job)
    with ThreadPoolExecutor(1) as sender:  # the parent may not be listening yet
        for call in calls:
            sender.submit(pipe.send_bytes, pickle.dumps(_outcome(function, call)))


def _outcome(function: Callable[..., Any], call: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*call), None
    except Exception as error:
        error.add_note(traceback.format_exc())
        return None, error


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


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
