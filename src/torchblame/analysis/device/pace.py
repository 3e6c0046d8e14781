"""How long steps take where a device runs behind the host: the pace at which they complete."""

import numpy as np
import polars as pl

from torchblame.analysis.model.intervals import Intervals, Ints

_NEVER = np.iinfo(np.int64).min


def with_pace(
    steps: pl.DataFrame, step_device: pl.DataFrame, ends: pl.Series | None = None
) -> pl.DataFrame:
    """Add `begin_ns` and `finish_ns` to rows with the host's `start_ns` and `end_ns`.

    A step begins once the host has started it and the devices are done with all earlier work, and
    finishes once both are done with it. Where that was not measured, `paced` is false and these
    are the host's times. If the rows are not all steps, or not whole ones, give all steps' `ends`.
    """
    host = Intervals(steps["start_ns"].to_numpy(), steps["end_ns"].to_numpy())
    if step_device.is_empty():
        return steps.with_columns(begin_ns="start_ns", finish_ns="end_ns", paced=False)
    times, mark = np.unique(step_device["time_ns"].to_numpy(), return_inverse=True)
    done = times.copy()
    np.maximum.at(done, mark, step_device["done_ns"].to_numpy())  # the last of the devices
    done = np.maximum.accumulate(done)
    paced = (host.end >= times[0]) & (host.end <= times[-1])
    every = host.end if ends is None else ends.to_numpy()
    times, done = _with_skipped(times, done, every[(every > times[0]) & (every < times[-1])])
    begin, finish = (
        np.maximum(edge, np.r_[_NEVER, done][np.searchsorted(times, edge, "right")])
        for edge in host
    )
    return steps.with_columns(
        begin_ns=np.where(paced, begin, host.start),
        finish_ns=np.where(paced, finish, host.end),
        paced=paced,
    )


def _with_skipped(times: Ints, done: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Steps with no mark, as during a graph's capture, share the time up to the next evenly."""
    every = np.union1d(times, ends)
    if len(every) == len(times):
        return times, done
    between = np.interp(np.arange(len(every)), np.searchsorted(every, times), done - done[0])
    between = between.round().astype(np.int64) + done[0]
    # A device that kept up says nothing of when the skipped steps ended; the host does.
    lag = (done - times)[np.searchsorted(times, every)]
    before = (done - times)[np.searchsorted(times, every, "right") - 1]
    return every, np.maximum.accumulate(np.clip(between, every, every + np.maximum(lag, before)))


def step_times() -> list[pl.Expr]:
    """The columns of `Run.steps` that follow from `with_pace`.

    `behind_ms` is the part of the host's time in which a device still worked on earlier steps.
    """
    start, end, begin = pl.col("start_ns"), pl.col("end_ns"), pl.col("begin_ns")
    return [
        ((pl.col("finish_ns") - begin) / 1e6).alias("total_ms"),
        ((end - start) / 1e6).alias("host_ms"),
        pl.when("paced").then((pl.min_horizontal(begin, end) - start) / 1e6).alias("behind_ms"),
    ]
