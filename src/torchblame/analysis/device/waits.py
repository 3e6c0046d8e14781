"""The device waiting for the host, and the host waiting for the device."""

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import covered, union_of
from torchblame.analysis.device.join import (
    IS_COMPUTE,
    device_windows,
    is_counted,
    join_kernels,
    locate_calls,
    name_matches,
    sum_by_place,
)
from torchblame.analysis.model.intervals import Intervals, Ints
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Linked
from torchblame.store.schema import NONE, WaitKind

# With less of its time spent waiting than this, faster kernels gain more than a faster host.
HOST_BOUND_SHARE = 1 / 3
# A long gap spans several lines, so it is shared out in slices of at least this, and this many.
SLICE_NS = 1_000
SLICES = 20_000
LAUNCH_LATENCY_NS = 50_000  # on an idle device, a kernel starts well within this of its launch
_BLOCKED_NS = 100_000  # a launch returns well within this, unless it has to wait

# Code that reads a value back on the program's behalf: a file, and the operators that do it.
_WITHIN = {
    "GradScaler": (r"amp[/\\]grad_scaler\.py$", "aten::item"),
    "Trainer": (r"transformers[/\\]trainer\.py$", "aten::is_nonzero"),
}
_SYNC = r"Synchronize|^(cuda|hip)Memcpy(WithStream|2D|Peer)?$|^(cu|hip)Memcpy(DtoH|HtoD)(_v2)?$"


def starved_gaps(kernels: pl.DataFrame, idle: Intervals) -> pl.DataFrame:
    """The part of each of a device's gaps in which nothing was queued on it.

    That is until the next kernel is launched, by `thread`. One with no launch was queued long ago.
    """
    ending = np.searchsorted(kernels["start_ns"].to_numpy(), idle.end)
    following = gather(kernels["thread", "start_ns", "launched_ns"], ending)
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


def blocking_calls(linked: Linked) -> pl.DataFrame:
    """The calls in which the host can wait for a device, with the blame columns.

    `sync` is false for a launch that was slow to return, as when the device's queue is full.
    """
    kernels, windows = linked.once(join_kernels), linked.once(device_windows)
    # An "async" copy to or from pageable memory does its waiting before the sync that follows it.
    pageable = kernels.filter(name_matches(linked, "Pageable"))["correlation"]
    waits = linked.table("waits").filter(pl.col("kind") != WaitKind.STREAM_FOR_EVENT)
    is_wait = name_matches(linked, _SYNC) | _among(waits["correlation"])
    launches = linked.table("launches").with_columns(
        calls=is_wait.cast(pl.Int64), sync=is_wait | _among(pageable)
    )
    launches = launches.filter(
        pl.col("sync") | (pl.col("dur_ns") >= _BLOCKED_NS),
        is_counted(windows, launches["start_ns"]),
    )
    end = pl.col("start_ns") + pl.col("dur_ns")
    calls = launches.drop("name").with_columns(end_ns=end).rename({"dur_ns": "wait_ns"})
    return locate_calls(linked, calls.sort("start_ns"))


def waits_by_place(linked: Linked, windows: Intervals) -> pl.DataFrame:
    """The source's own record of synchronisations: `wait` (its kind), `calls` and `total_ns`."""
    calls = linked.table("launches").filter(pl.col("correlation") != NONE)
    waits = linked.table("waits").select("correlation", wait="kind", total_ns="dur_ns")
    calls = calls.join(waits, on="correlation")
    calls = calls.filter(is_counted(windows, calls["start_ns"]))
    calls = calls.with_columns(end_ns=pl.col("start_ns") + pl.col("dur_ns"), calls=1)
    found = sum_by_place(linked, locate_calls(linked, calls), ["wait"], ["calls", "total_ns"])
    kinds = {int(kind): kind.name.lower().replace("_", " ") for kind in WaitKind}
    return found.with_columns(
        pl.col("wait").replace_strict(kinds, default=None, return_dtype=pl.String)
    )


def syncs_by_place(
    linked: Linked, blocked: pl.DataFrame, kernels: pl.DataFrame, gaps: pl.DataFrame
) -> pl.DataFrame:
    """`calls`, the host's `wait_ns`, and the `idle_ns` of the gaps that the drained queue left."""
    calls = blocked.filter("sync")
    if not linked.meta.whole_run:
        follow = _launches_follow(calls, kernels, linked.once(device_windows))
        calls = calls.filter((pl.col("op") != NONE) | follow)

    # Each gap goes to the first call that ends after it began, if the two overlap.
    calls = calls.sort("end_ns")
    starts, ends = gaps["start_ns"].to_numpy(), gaps["end_ns"].to_numpy()
    first = np.searchsorted(calls["end_ns"].to_numpy(), starts)
    drained = np.r_[calls["start_ns"].to_numpy(), np.iinfo(np.int64).max][first] <= starts
    idle = np.zeros(calls.height, np.int64)
    np.add.at(idle, first[drained], (ends - starts)[drained])
    repeats = linked.steps.height > 1
    idle = np.maximum(idle, _idle_for_want_of_a_lead(calls, kernels, gaps, repeats))
    calls = calls.with_columns(idle_ns=idle, within=_within(linked, calls["stack"]))
    found = sum_by_place(linked, calls, ["within"], ["calls", "wait_ns", "idle_ns"])
    expected = {name: op for name, (_, op) in _WITHIN.items()}
    reads = pl.col("within").replace_strict(expected, default=None) == pl.col("op")
    return found.with_columns(pl.when(reads).then("within"))


def _idle_for_want_of_a_lead(
    calls: pl.DataFrame, kernels: pl.DataFrame, gaps: pl.DataFrame, repeats: bool
) -> Ints:
    """Without a wait the host would lead by the compute that it waited for, and hide later gaps.

    Where the loop `repeats`, the gaps before a window's first wait stand for those after its last.
    """
    waits = Intervals(calls["start_ns"].to_numpy(), calls["end_ns"].to_numpy())
    lead = covered(union_of(kernels.filter(IS_COMPUTE)), waits)
    idle, long = np.zeros(calls.height, np.int64), np.flatnonzero(lead >= _BLOCKED_NS)
    if len(long):
        gaps = gaps.drop_nulls("thread").filter((pl.col("end_ns") > waits.end[long[0]]) | repeats)
        starts, ends = gaps["start_ns"].to_numpy(), gaps["end_ns"].to_numpy()
        np.add.at(idle, long[np.searchsorted(waits.end[long], ends) - 1], ends - starts)
    return np.minimum(idle, lead)


def _within(linked: Linked, stacks: pl.Series) -> pl.Series:
    """Which of `_WITHIN` made each call, going by its innermost frame."""
    files = gather(linked.stacks[["frame_file"]], stacks)
    matches = (
        pl.when(pl.col("frame_file").str.contains(file)).then(pl.lit(name))
        for name, (file, _) in _WITHIN.items()
    )
    return files.select(pl.coalesce(matches)).to_series()


def _among(correlations: pl.Series) -> pl.Expr:
    return pl.col("correlation").is_in(correlations.filter(correlations != NONE).implode())


def _launches_follow(calls: pl.DataFrame, kernels: pl.DataFrame, windows: Intervals) -> pl.Series:
    """False for the profiler's own synchronisation, at the end of its window."""
    launches = np.sort(kernels["launch_ns"].drop_nulls().to_numpy())
    times, ends = calls["start_ns"].to_numpy(), np.r_[windows.end[:-1], np.iinfo(np.int64).max]
    window_ends = ends[np.searchsorted(ends, times)]
    return pl.Series(np.searchsorted(launches, window_ends) > np.searchsorted(launches, times))
