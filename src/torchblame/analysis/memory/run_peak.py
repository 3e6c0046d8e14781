"""The highest point of the whole run, in whatever step or stage, and what was live then."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.blocks import live_at, live_curve
from torchblame.analysis.memory.ledger import PLACE, Ledger
from torchblame.analysis.memory.results import Moment, Snapshot


class RunPeak(NamedTuple):
    bytes: int | None = None
    at: Moment | None = None
    # These two are known only where the ledger was watching.
    time_ns: int | None = None
    live: Snapshot | None = None


def find_run_peak(
    ledger: Ledger,
    counted: pl.DataFrame,
    steps: pl.DataFrame,
    unseen: pl.DataFrame,
    peak_ns: int | None,
) -> RunPeak:
    """`counted` are the recorder's own figures, and `peak_ns` is the recorded steps' peak."""
    found = _in_ledger(ledger, steps, unseen, peak_ns)
    highest = counted["peak_bytes"].max()
    if isinstance(highest, int) and highest > (found.bytes or 0):
        end_ns, stack = counted.filter(peak_bytes=highest).select("end_ns", "peak_stack").row(0)
        return RunPeak(highest, ledger.moment(end_ns - 1, stack))
    return found


def _in_ledger(
    ledger: Ledger, steps: pl.DataFrame, unseen: pl.DataFrame, peak_ns: int | None
) -> RunPeak:
    times, levels = ints(ledger.curve, "time_ns"), ints(ledger.curve, "bytes")
    if not levels.any():
        return RunPeak()
    later_ns = times
    if unseen.height:
        estimate = live_curve(unseen, pl.DataFrame())
        later_ns = _fullest_repeat(times, steps, live_at(estimate, steps["end_ns"]))
        levels = levels + live_at(estimate, pl.Series(later_ns)).to_numpy()
    row = int(levels.argmax())
    time_ns, when_ns = int(times[row]), int(later_ns[row])
    if peak_ns is not None and live_at(ledger.curve, pl.Series([peak_ns])).item() >= levels[row]:
        time_ns = when_ns = peak_ns  # as high, and better known

    kept = unseen.filter(pl.col("born_ns") <= when_ns, pl.col("died_ns") > when_ns)
    kept = ledger.process.with_lines(kept.group_by("stack").agg(pl.sum("bytes")))
    kept = kept.select(*PLACE, "bytes", part=pl.lit("other"))
    live = pl.concat([ledger.live_blocks(time_ns), kept], how="diagonal_relaxed")
    at = ledger.moment(time_ns)
    if when_ns != time_ns:
        at = replace(at, step=ledger.moment(when_ns).step)
    snapshot = replace(ledger.snapshot(live), estimated_bytes=int(kept["bytes"].sum()))
    return RunPeak(int(levels[row]), at, time_ns, snapshot)


def _fullest_repeat(times: np.ndarray, steps: pl.DataFrame, unseen: pl.Series) -> np.ndarray:
    """An observed step's course repeats until the next window, on top of what piles up unseen."""
    begins = pl.col("observed") & ~pl.col("observed").shift(fill_value=False)
    size, end_ns = pl.col("unseen"), pl.col("end_ns")
    fullest = pl.when("observed", size.max().over("window") > size)
    fullest = fullest.then(end_ns.get(size.arg_max()).over("window"))
    later = steps.with_columns(unseen=unseen, window=begins.cum_sum()).select(fullest).to_series()
    step = np.searchsorted(ints(steps, "end_ns"), times)
    later_ns = np.r_[later.fill_null(0).to_numpy(), 0][step]
    inside = times >= np.r_[ints(steps, "start_ns"), 0][step]
    return np.where(inside, np.maximum(later_ns, times), times)
