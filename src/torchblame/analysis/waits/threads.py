"""The loop's waits on a future, a queue or a thread, and the threads that work meanwhile."""

from typing import NamedTuple

import numpy as np
import polars as pl

from torchblame.analysis.model.intervals import Flags, at
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.tree import ancestors
from torchblame.store.schema import NONE, FrameKind

_WAITING = (
    r"(^|/)(threading|queue|selectors|concurrent/futures/\w+|"
    r"multiprocessing/(connection|pool|queues))\.py$"
)
_LOADER = "torch/utils/data/dataloader.py"
# A thread that is busy for less of the wait than this is not what it waits for.
_LEAST_SHARE_OF_WAIT = 0.5


class Work(NamedTuple):
    thread: str
    file: str
    line: int
    ms: float


class ThreadWait(NamedTuple):
    """Times are sums, as in `Run.costs`."""

    file: str
    line: int
    ms: float
    in_data_phase: bool
    work: Work | None  # the other threads' costliest line; None if they don't explain the wait


def is_waiting(run: Run, stacks: pl.Series) -> pl.Series:
    """Whether each of these stacks ends in one of the standard library's waits."""
    return pl.Series(at(run.once(_waiting_stacks), stacks.fill_null(NONE).to_numpy(), False))


def _waiting_stacks(run: Run) -> Flags:
    file = pl.col("frame_file").str.replace_all("\\", "/", literal=True)
    waits = (file.str.contains(_WAITING) & ~pl.col("user")).fill_null(False)
    builtin = (pl.col("frame_kind") == FrameKind.BUILTIN).fill_null(False)
    own, builtins = (flags.to_numpy() for flags in run.stacks.select(waits, builtin))
    found: Flags = own | (builtins & at(own, run.stacks["parent"].to_numpy(), False))
    return found


def longest_thread_wait(run: Run) -> ThreadWait | None:
    """A DataLoader's waits are not among them."""
    if not run.once(_waiting_stacks).any():
        return None
    costs = run.costs.filter(process="main")
    costs = costs.with_columns(waits=is_waiting(run, costs["stack"])).drop_nulls("file")
    waits = costs.filter("loop", "waits")
    waits = waits.filter(~pl.col("stack").is_in(_under_a_loader(run, waits["stack"])))
    in_data = pl.col("python_ms").filter(pl.col("phase") == "data").sum() > pl.sum("python_ms") / 2
    lines = waits.group_by("file", "line").agg(pl.sum("python_ms"), in_data.alias("in_data"))
    if lines.is_empty():
        return None
    file, line, ms, in_data_phase = lines.sort("python_ms", "file", "line").row(-1)
    return ThreadWait(file, line, ms, in_data_phase, _work(costs, ms))


def _work(costs: pl.DataFrame, wait_ms: float) -> Work | None:
    """`total_ms` would count a line's backward, which the loop runs."""
    others = costs.filter(~pl.col("loop"), ~pl.col("waits"))
    ms = pl.sum_horizontal("op_ms", "python_ms").sum()
    lines = others.group_by("thread", "file", "line").agg(ms=ms)
    busy = lines.filter(pl.sum("ms") >= _LEAST_SHARE_OF_WAIT * wait_ms, pl.col("ms") > 0)
    by_line = busy.group_by("file", "line").agg(pl.col("thread").sort_by("ms").last(), pl.sum("ms"))
    if by_line.is_empty():
        return None
    return Work(**by_line.sort("ms", "file", "line").row(-1, named=True))


def _under_a_loader(run: Run, stacks: pl.Series) -> list[int]:
    files = run.stacks["frame_file"].str.replace_all("\\", "/", literal=True)
    is_loader = np.asarray(files.str.ends_with(_LOADER).fill_null(False))
    return ancestors(run.stacks, stacks, is_loader)["stack"].to_list()
