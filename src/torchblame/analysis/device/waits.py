"""The device waiting for the host, and the host waiting for the device."""

import numpy as np
import polars as pl

from torchblame.analysis.device.join import is_counted, locate_calls, name_matches, sum_by_place
from torchblame.analysis.model.intervals import Intervals
from torchblame.analysis.model.stages import Linked
from torchblame.store.schema import NONE

# A long gap spans several lines, so it is shared out in slices of at least this, and this many.
SLICE_NS = 1_000
SLICES = 20_000
LAUNCH_LATENCY_NS = 50_000  # on an idle device, a kernel starts well within this of its launch

_SYNC = r"Synchronize|^(cuda|hip)Memcpy(WithStream|2D|Peer)?$|^(cu|hip)Memcpy(DtoH|HtoD)(_v2)?$"


def starved_gaps(kernels: pl.DataFrame, idle: Intervals) -> pl.DataFrame:
    """The part of each of a device's gaps in which nothing was queued on it.

    That is until the next kernel is launched, by `thread`. One with no launch was queued long ago.
    """
    ending = pl.Series(np.searchsorted(kernels["start_ns"].to_numpy(), idle.end))
    following = kernels.select(
        pl.col("thread", "start_ns", "launched_ns").gather(ending, null_on_oob=True)
    )
    start, end, launched = pl.col("start_ns"), pl.col("end_ns"), following["launched_ns"]
    was_held_up = following["start_ns"] - launched > LAUNCH_LATENCY_NS
    fed = (
        pl.when(launched > start)
        .then(pl.when(was_held_up).then(pl.min_horizontal(launched, end)).otherwise(end))
        .when(launched.is_not_null() | (following["start_ns"] <= end))
        .then(start)
        .otherwise(end)
    )
    gaps = pl.DataFrame({"start_ns": idle.start, "end_ns": idle.end})
    return gaps.with_columns(following["thread"], end_ns=fed).filter(end > start)


def idle_by_place(linked: Linked, gaps: pl.DataFrame) -> pl.DataFrame:
    """`idle_ns` and `gaps` by what the host was running meanwhile."""
    starts, ends = gaps["start_ns"].to_numpy(), gaps["end_ns"].to_numpy()
    width = max(SLICE_NS, int((ends - starts).sum()) // SLICES)
    counts = -((starts - ends) // width)
    gap = np.repeat(np.arange(len(starts)), counts)
    nth = np.arange(len(gap)) - np.repeat(np.cumsum(counts) - counts, counts)
    begins = starts[gap] + nth * width
    lengths = np.minimum(ends[gap] - begins, width)
    slices = pl.DataFrame(
        {
            "thread": gaps["thread"].fill_null(linked.loop_thread).gather(gap),
            "time_ns": begins + lengths // 2,
            "idle_ns": lengths,
            "gaps": (nth == counts[gap] - 1).astype(np.int32),
        }
    )
    # Autograd's thread is to blame only while it works; before that, the loop hasn't called it.
    located = linked.locate(slices)
    elsewhere = (located["thread"] != linked.loop_thread) & (located["op"] == NONE)
    in_loop = slices.filter(elsewhere).with_columns(thread=pl.lit(linked.loop_thread, pl.Int64))
    parts = [located.filter(~elsewhere), linked.locate(in_loop)]
    return sum_by_place(linked, pl.concat(parts, how="vertical_relaxed"), [], ["idle_ns", "gaps"])


def syncs_by_place(
    linked: Linked, kernels: pl.DataFrame, gaps: pl.DataFrame, windows: Intervals
) -> pl.DataFrame:
    """`calls`, the host's `wait_ns`, and the `idle_ns` of the gaps that the drained queue left."""
    # An "async" copy to or from pageable memory does its waiting before the sync that follows it.
    pageable = kernels.filter(name_matches(linked, "Pageable"))["correlation"]
    is_sync = name_matches(linked, _SYNC)
    calls = (
        linked.table("launches")
        .filter(is_sync | pl.col("correlation").is_in(pageable.implode()))
        .select(
            "thread",
            "start_ns",
            end_ns=pl.col("start_ns") + pl.col("dur_ns"),
            wait_ns="dur_ns",
            calls=is_sync.cast(pl.Int64),
        )
        .sort("start_ns")
    )
    calls = locate_calls(linked, calls.filter(is_counted(windows, calls["start_ns"])))
    calls = calls.filter((pl.col("op") != NONE) | _launches_follow(calls, kernels, windows))

    # Each gap goes to the first call that ends after it began, if the two overlap.
    calls = calls.sort("end_ns")
    starts, ends = gaps["start_ns"].to_numpy(), gaps["end_ns"].to_numpy()
    first = np.searchsorted(calls["end_ns"].to_numpy(), starts)
    drained = np.r_[calls["start_ns"].to_numpy(), np.iinfo(np.int64).max][first] <= starts
    idle = np.zeros(calls.height, np.int64)
    np.add.at(idle, first[drained], (ends - starts)[drained])
    calls = calls.with_columns(idle_ns=idle)
    return sum_by_place(linked, calls, [], ["calls", "wait_ns", "idle_ns"])


def _launches_follow(calls: pl.DataFrame, kernels: pl.DataFrame, windows: Intervals) -> pl.Series:
    """False for the profiler's own synchronisation, at the end of its window."""
    launches = np.sort(kernels["launch_ns"].drop_nulls().to_numpy())
    times, ends = calls["start_ns"].to_numpy(), np.r_[windows.end[:-1], np.iinfo(np.int64).max]
    window_ends = ends[np.searchsorted(ends, times)]
    return pl.Series(np.searchsorted(launches, window_ends) > np.searchsorted(launches, times))
