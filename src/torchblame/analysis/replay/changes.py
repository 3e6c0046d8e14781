"""How to say what a fix would scale.

`work` is a Polars expression on `Replay.activities`, which has these columns:

| column                 | meaning |
|------------------------|---------|
| lane                   | loop, thread, worker, device, comm, or sync for a wait for a device |
| rank, stack, phase, op | as in `Run.costs`; a kernel has its launch's, a sync its outermost `op` |
| file, line, function   | the line that is blamed |
| root, path             | the innermost module |
| kind                   | forward, backward, recompute, python, compile or own |
| kernel                 | its name; null on the host, and for the delay before a kernel |

Waiting for a device, a worker, a thread or a rank is no work, so scaling the line that waits gains
nothing. A `sync` that is scaled to 0 is removed, and the host runs on.
"""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

ON_LOOP = pl.col("lane") == "loop"
IN_THREADS = pl.col("lane") == "thread"
IN_WORKERS = pl.col("lane") == "worker"
ON_DEVICE = pl.col("lane") == "device"
COMM = pl.col("lane") == "comm"
SYNCS = pl.col("lane") == "sync"
PYTHON = pl.col("kind") == "python"
BACKWARD = pl.col("kind") == "backward"


class Change(NamedTuple):
    """`work` takes `factor` times as long, or with `less_ms`, that much less in each step.

    That is in each lane that it has, as a mean over ranks unless `rank` names the one to change.
    """

    work: pl.Expr
    factor: float = 0.0
    less_ms: float | None = None
    rank: int | None = None


def on_lines(places: Iterable[tuple[str | None, int | None]]) -> pl.Expr:
    """What is blamed on any of these files and lines."""
    each = (pl.col("file").eq_missing(f) & pl.col("line").eq_missing(n) for f, n in set(places))
    return pl.any_horizontal(pl.lit(False), *each)


def on_line(file: str | None, line: int | None) -> pl.Expr:
    return on_lines([(file, line)])


def in_phases(*phases: str) -> pl.Expr:
    return pl.col("phase").is_in(phases)
