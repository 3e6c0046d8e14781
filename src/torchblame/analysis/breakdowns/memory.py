"""Memory by source line."""

import polars as pl

from torchblame.analysis.breakdowns.lines import PLACE
from torchblame.analysis.memory.results import Memory, Snapshot
from torchblame.analysis.model.run import Run

_LEAK_KINDS = {
    "numpy": "NumPy arrays",
    "python": "Python objects",
    "container": "arrays, objects",
    "graph": "autograd graphs",
    "fragments": "free room",
    "unknown": "not tensors",
}


def memory_by_line(run: Run) -> pl.DataFrame:
    """file, line (null for what has none), source, peak_bytes, and alloc_bytes a step."""
    lines = run.lines.drop_nulls("alloc_bytes").group_by(PLACE, maintain_order=True)
    return lines.agg(
        pl.first("source"), pl.sum("peak_bytes"), pl.sum("alloc_bytes") / run.summary.divisor
    )


def all_leaks(memory: Memory) -> pl.DataFrame:
    """`Memory.leaks` and the hosts', largest first, with their `kind` in words."""
    others = [
        host.leaks.with_columns(
            pl.col("kind").replace(_LEAK_KINDS),
            rank=host.rank,
            device=pl.lit("cpu"),
            confirmed=True,
        )
        for host in memory.hosts
    ]
    tensors = memory.leaks.with_columns(kind=pl.lit("tensors"))
    leaks = pl.concat([tensors, *others], how="diagonal_relaxed")
    leaks = leaks.sort("growth_bytes", descending=True, maintain_order=True)
    return leaks.unique(["device", "kind", *PLACE], keep="first", maintain_order=True)


def holders_by_line(snapshot: Snapshot) -> pl.DataFrame:
    """file, line, bytes, and the list of `parts` that they are. Largest first."""
    lines = snapshot.holders.group_by(PLACE, maintain_order=True)
    sums = lines.agg(pl.sum("bytes"), parts=pl.col("part").unique(maintain_order=True))
    return sums.sort("bytes", descending=True, maintain_order=True)
