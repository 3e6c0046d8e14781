"""Memory by source line."""

import polars as pl

from torchblame.analysis.breakdowns.lines import PLACE
from torchblame.analysis.memory.results import Snapshot
from torchblame.analysis.model.run import Run


def memory_by_line(run: Run) -> pl.DataFrame:
    """file, line (null for what has none), source, peak_bytes, alloc_bytes."""
    lines = run.lines.drop_nulls("alloc_bytes").group_by(PLACE, maintain_order=True)
    return lines.agg(
        pl.first("source"), pl.sum("peak_bytes"), pl.sum("alloc_bytes") / run.summary.divisor
    )


def holders_by_line(snapshot: Snapshot) -> pl.DataFrame:
    """file, line, bytes, and the list of `parts` that they are. Largest first."""
    lines = snapshot.holders.group_by(PLACE, maintain_order=True)
    sums = lines.agg(pl.sum("bytes"), parts=pl.col("part").unique(maintain_order=True))
    return sums.sort("bytes", descending=True, maintain_order=True)
