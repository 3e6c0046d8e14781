"""The highest point of the whole run, in whatever step or stage, and what was live then."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.blocks import live_at, live_curve
from torchblame.analysis.memory.ledger import PLACE, Ledger
from torchblame.analysis.memory.results import Moment, Snapshot
from torchblame.store.schema import NONE

_SAME_NEWS = 1.02  # a peak that is higher by less


class Peak(NamedTuple):
    bytes: int
    at: Moment
    # These are known only where the ledger was watching.
    time_ns: int | None = None
    blocks: pl.DataFrame | None = None  # as `Ledger.live_blocks`
    estimated_bytes: int = 0

    def snapshot(self, ledger: Ledger) -> Snapshot | None:
        if self.blocks is None:
            return None
        return replace(ledger.snapshot(self.blocks), estimated_bytes=self.estimated_bytes)


def peak_at(ledger: Ledger, time_ns: int) -> Peak:
    live = ledger.live_blocks(time_ns)
    return Peak(int(live["bytes"].sum()), ledger.moment(time_ns), time_ns, live)


def find_run_peak(
    ledger: Ledger,
    counted: pl.DataFrame,
    steps: pl.DataFrame,
    unseen: pl.DataFrame,
    recorded: Peak | None,
) -> Peak | None:
    """`counted` are the recorder's own figures, and `recorded` is the recorded steps' peak.

    A better known moment that is nearly as high stands for it, with the difference on no line.
    """
    candidates = recorded, _in_ledger(ledger, steps, unseen), _counted(ledger, counted)
    best_known_first = [peak for peak in candidates if peak]
    if not best_known_first:
        return None
    highest = max(peak.bytes for peak in best_known_first)
    peak = next(peak for peak in best_known_first if _SAME_NEWS * peak.bytes >= highest)
    if peak.blocks is None or peak.bytes == highest:
        return peak
    rest = pl.DataFrame({"stack": [NONE], "bytes": [highest - peak.bytes]})
    return peak._replace(bytes=highest, blocks=_with_others(ledger, peak.blocks, rest))


def _counted(ledger: Ledger, counted: pl.DataFrame) -> Peak | None:
    highest = counted["peak_bytes"].max()
    if not isinstance(highest, int) or not highest:
        return None
    end_ns, stack = counted.filter(peak_bytes=highest).select("end_ns", "peak_stack").row(0)
    return Peak(highest, ledger.moment(end_ns - 1, stack))


def _with_others(ledger: Ledger, live: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
    """Adds rows of `stack` and `bytes` that are no blocks of the ledger."""
    others = ledger.process.with_lines(others).select(
        *PLACE,
        "stack",
        "bytes",
        owner=ledger.process.loop_thread,
        module=NONE,
        part=pl.lit("other"),
    )
    return pl.concat([live, others], how="diagonal_relaxed")


def _in_ledger(ledger: Ledger, steps: pl.DataFrame, unseen: pl.DataFrame) -> Peak | None:
    times, levels = ints(ledger.curve, "time_ns"), ints(ledger.curve, "bytes")
    if not levels.any():
        return None
    later_ns = times
    if unseen.height:
        estimate = live_curve(unseen, pl.DataFrame())
        later_ns = _fullest_repeat(times, steps, live_at(estimate, steps["end_ns"]))
        levels = levels + live_at(estimate, pl.Series(later_ns)).to_numpy()
    row = int(levels.argmax())
    time_ns, when_ns = int(times[row]), int(later_ns[row])
    peak = peak_at(ledger, time_ns)
    kept = unseen.filter(pl.col("born_ns") <= when_ns, pl.col("died_ns") > when_ns)
    if kept.is_empty() or peak.blocks is None:
        return peak
    kept = kept.group_by("stack", maintain_order=True).agg(pl.sum("bytes"))
    estimated = int(kept["bytes"].sum())
    at = replace(peak.at, step=ledger.moment(when_ns).step)
    blocks = _with_others(ledger, peak.blocks, kept)
    return Peak(peak.bytes + estimated, at, time_ns, blocks, estimated)


def _fullest_repeat(times: np.ndarray, steps: pl.DataFrame, unseen: pl.Series) -> np.ndarray:
    """An observed step's course repeats until the next window, on top of what piles up unseen."""
    begins = pl.col("observed") & ~pl.col("observed").shift(fill_value=False)
    size, end_ns = pl.col("unseen"), pl.col("end_ns")
    rises_later = pl.when("observed", size.max().over("window") > size)
    fullest = rises_later.then(end_ns.get(size.arg_max()).over("window"))
    later = steps.with_columns(unseen=unseen, window=begins.cum_sum()).select(fullest).to_series()
    step = np.searchsorted(ints(steps, "end_ns"), times)
    later_ns = np.r_[later.fill_null(0).to_numpy(), 0][step]
    inside = times >= np.r_[ints(steps, "start_ns"), 0][step]
    return np.where(inside, np.maximum(later_ns, times), times)
