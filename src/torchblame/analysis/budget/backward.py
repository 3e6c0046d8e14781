"""Shares the time under `.backward()` among forward lines, as the recorded steps divide it."""

import polars as pl

from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import at
from torchblame.analysis.model.stages import Kind, Linked, Outline, Phase
from torchblame.analysis.weights import step_weights

# A step's backward that is longer than this, against the longest recorded one, did something that
# no window saw. The excess stays on the line that calls it.
_LONGEST_ALIKE = 1.5


def backward_sums(window: Linked) -> pl.DataFrame:
    """The backward phase by `step` (a row of the steps) and `stack`: `total_ns`."""
    counts = (
        pl.col("recorded"),
        pl.col("phase") == Phase.BACKWARD,
        pl.col("owner") == window.loop_thread,
        pl.col("kind") < Kind.COMPILE,
        pl.col("stack") >= 0,
    )
    rows = pl.concat(
        table.lazy().filter(counts).select("step", "stack", total_ns=pl.col(time).cast(pl.Float64))
        for table, time in ((window.ops, "blamed_ns"), (window.python, "dur_ns"))
    )
    sums = rows.group_by("step", "stack").sum().collect()
    return share_out(window, sums, ["total_ns"]).select("step", "stack", "total_ns")


def share_backward(
    process: Outline, stretches: pl.DataFrame, rows: pl.DataFrame, windows: list[pl.DataFrame]
) -> pl.DataFrame:
    """`rows` of `Sightings`, with `backward_ns`: the part of a row that was moved to it."""
    rows = rows.with_columns(backward_ns=0.0)
    recorded = pl.concat(windows, how="vertical_relaxed") if windows else None
    if recorded is None or not recorded["total_ns"].sum():
        return rows
    longest_ns = recorded.group_by("step").agg(pl.sum("total_ns")).select(pl.max("total_ns")).item()
    room = stretches.select(
        (pl.col("stage") == process.stage).fill_null(False)
        * pl.col("steps")
        * (longest_ns * _LONGEST_ALIKE)
    ).to_series()
    under = pl.col("in_backward") & pl.col("label").is_null()
    under_ns = (pl.col("total_ns") * under).sum().over("stretch")
    moved = (pl.lit(room.gather(rows["stretch"])) / under_ns.clip(1)).clip(0, 1) * under
    figures = pl.col("total_ns", "samples", "visits")
    pooled = rows.select("stretch", figures * moved).group_by("stretch").sum()
    shared = pooled.filter(pl.col("total_ns") > 0).join(_shares(process, recorded), how="cross")
    shared = shared.select(
        "stretch",
        "stack",
        pl.col("total_ns", "samples") * pl.col("share"),
        # The lines share the pool's sampling error, and don't each have their own.
        pl.col("visits") * pl.col("share") ** 2,
        backward_ns=pl.col("total_ns") * pl.col("share"),
    )
    return pl.concat([rows.with_columns(figures * (1 - moved)), shared], how="diagonal_relaxed")


def _shares(process: Outline, recorded: pl.DataFrame) -> pl.DataFrame:
    """One `stack` for each line, and its `share`. A step counts for all those that are like it."""
    steps = process.steps.with_row_index("row").filter(pl.col("stage") == process.stage)
    weights = pl.zeros(process.steps.height, eager=True).scatter(
        steps["row"], step_weights(steps, pl.col("end_ns") - pl.col("start_ns"))
    )
    weighted = pl.col("total_ns") * pl.Series(at(weights.to_numpy(), ints(recorded, "step"), 0.0))
    lines = process.with_lines(recorded.with_columns(weighted)).group_by("file", "line")
    shares = lines.agg(pl.min("stack"), pl.sum("total_ns"))
    return shares.select("stack", share=pl.col("total_ns") / pl.sum("total_ns").clip(1))
