"""Memory by source line."""

import polars as pl

from torchblame.analysis.breakdowns.lines import PLACE
from torchblame.analysis.memory.results import Snapshot
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.lines import source_of


def memory_by_line(run: Run) -> pl.DataFrame:
    """file, line (null for what has none), source, peak_bytes of the run's peak, alloc_bytes."""
    lines = run.lines.drop_nulls("alloc_bytes").group_by(PLACE, maintain_order=True)
    sums = lines.agg(
        pl.first("source"), pl.sum("peak_bytes"), pl.sum("alloc_bytes") / run.summary.divisor
    )
    devices = run.memory.devices.values() if run.memory else []
    if all(device.peaks_in_recorded_steps or not device.run_peak for device in devices):
        return sums
    peaks = [live for device in devices if (live := device.highest[2] or device.peak)]
    held = pl.concat((live.holders for live in peaks), how="vertical_relaxed")
    held = held.group_by(PLACE, maintain_order=True).agg(peak_bytes=pl.sum("bytes"))
    both = sums.select(*PLACE, "alloc_bytes").join(
        held.cast({"line": sums["line"].dtype}),
        on=PLACE,
        how="full",
        coalesce=True,
        nulls_equal=True,
    )
    sizes = pl.col("peak_bytes", "alloc_bytes").fill_null(0)
    return both.select(*PLACE, source_of(both, run.sources).alias("source"), sizes).sort(PLACE)


def holders_by_line(snapshot: Snapshot) -> pl.DataFrame:
    """file, line, bytes, and the list of `parts` that they are. Largest first."""
    lines = snapshot.holders.group_by(PLACE, maintain_order=True)
    sums = lines.agg(pl.sum("bytes"), parts=pl.col("part").unique(maintain_order=True))
    return sums.sort("bytes", descending=True, maintain_order=True)
