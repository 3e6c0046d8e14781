"""In the budget of a whole run, moves the time spent waiting for a device to the work waited for.

The pulse sees where the loop is, which may be any line that finds the device's queue full or needs
a result. The recorded steps say what each line costs by itself, and whose kernels fill the device.
"""

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import covered, union_of
from torchblame.analysis.device.reduce import reduce_device
from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Intervals
from torchblame.analysis.model.stages import Kind, Linked, Outline

WAITING = "(waiting for the GPU)"
_LINE = ["file", "line", "function"]
_SUMS = ["host_ns", "launch_ns", "sync_ns", "device_ns", "device_backward_ns"]


def line_sums(window: Linked) -> pl.DataFrame | None:
    """The loop's time on each line, its calls of the device, and its kernels' time."""
    device = window.once(reduce_device)
    if device.detail is None or device.charges is None:
        return None
    on_loop = pl.col("recorded"), pl.col("owner") == window.loop_thread
    backward = pl.col("kind").is_in([Kind.BACKWARD, Kind.RECOMPUTE])
    parts = [
        window.ops.filter(on_loop).select("stack", host_ns="blamed_ns"),
        window.python.filter(on_loop).select("stack", host_ns="dur_ns"),
        device.charges.select(
            "stack", "device_ns", device_backward_ns=backward * pl.col("device_ns")
        ),
    ]
    rows = pl.concat(parts, how="diagonal_relaxed").group_by("stack").sum()
    rows = window.with_lines(share_out(window, rows, rows.columns[1:]))
    calls = (
        device.detail.work.select(*_LINE, "launch_ns"),
        device.detail.syncs.select(*_LINE, sync_ns="wait_ns"),
    )
    return _summed([rows, *calls])


def charge_waits(
    process: Outline, stretches: pl.DataFrame, lines: pl.DataFrame, windows: list[pl.DataFrame]
) -> pl.DataFrame:
    """`lines` has `stretch` (a row of `stretches`), the line, `total_ns`, `backward_ns` and
    `variance`, and `windows` are from `line_sums`. Call `with_totals` afterwards.
    """
    if process.table("step_device").is_empty():
        return lines
    nothing = lines.clear().select(*_LINE, **dict.fromkeys(_SUMS, 0.0)).clear()
    recorded = _summed([nothing, *windows]).with_columns(pl.col(_SUMS) / process.recorded_steps)
    reported = (pl.col("stage") == process.stage).fill_null(False)
    facts = stretches.select(
        stretch=pl.int_range(pl.len()),
        steps=pl.col("steps") * reported,
        behind_ns=_behind_ns(process, stretches),
        # The kernels of other stages are not known.
        known=reported | (pl.col("stage").fill_null("") == ""),
    )
    rows = lines.join(facts, on="stretch").join(recorded, on=_LINE, how="left", nulls_equal=True)

    own_ns = (pl.col("host_ns") - pl.col("launch_ns") - pl.col("sync_ns")).fill_null(0).clip(0)
    excess = (pl.col("total_ns") - own_ns * pl.col("steps")).clip(0)
    in_syncs = pl.min_horizontal(excess, pl.col("sync_ns").fill_null(0) * pl.col("steps"))
    rows = rows.with_columns(in_syncs=in_syncs, rest=excess - in_syncs)
    # While the device was behind, the lines with most time to explain are those that waited.
    rest, left = pl.col("rest"), pl.col("behind_ns") - pl.sum("in_syncs").over("stretch")
    taken = pl.min_horizontal(rest, (left - (rest.cum_sum().over("stretch") - rest)).clip(0))
    rows = rows.sort("rest", descending=True).with_columns(waited=pl.col("in_syncs") + taken)

    kept = 1 - pl.col("waited") / pl.col("total_ns").clip(1)
    waits = rows.group_by("stretch", "known").agg(pl.sum("waited")).filter(pl.col("waited") > 0)
    waits = _with_last_wait_in_steps(process, stretches, waits)
    moved = waits.join(_shares(recorded), on="known").select(
        "stretch",
        *_LINE,
        total_ns=pl.col("waited") * pl.col("share"),
        backward_ns=pl.col("waited") * pl.col("backward_share"),
    )
    rows = rows.with_columns(pl.col("total_ns", "backward_ns", "variance") * kept)
    found = pl.concat([rows.select(lines.columns), moved], how="diagonal_relaxed")
    return found.group_by("stretch", *_LINE).sum().filter(pl.col("total_ns") > 0)


def with_totals(stretches: pl.DataFrame, before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    """`stretches` with the time that `charge_waits` has moved between them."""
    change = np.zeros(stretches.height)
    np.add.at(change, ints(after, "stretch"), after["total_ns"].to_numpy())
    np.subtract.at(change, ints(before, "stretch"), before["total_ns"].to_numpy())
    return stretches.with_columns(pl.col("total_ns") + pl.Series(change.round().astype(np.int64)))


def _with_last_wait_in_steps(
    process: Outline, stretches: pl.DataFrame, waits: pl.DataFrame
) -> pl.DataFrame:
    """What the device still does once the host has left the loop is the steps' work, not exit's."""
    last = process.steps.tail(1)
    numbered = stretches.with_columns(stretch=pl.int_range(pl.len()))
    steps = numbered.filter(pl.col("stage").is_in(last["stage"].implode()), pl.col("steps") > 0)
    if steps.is_empty():
        return waits
    after = numbered.filter(pl.col("stage").is_null(), pl.col("start_ns") >= last["end_ns"][0])
    is_late = pl.col("stretch").is_in(after["stretch"].implode())
    done_ns = int(ints(process.table("step_device"), "done_ns").max())
    # The process does not end before the device is done, though the program may.
    unseen_ns = max(done_ns - (process.meta.end_ns or done_ns), 0)
    late_ns = float(waits.filter(is_late)["waited"].sum()) + unseen_ns
    shared = steps.select(
        "stretch",
        known=pl.col("stage") == process.stage,
        waited=late_ns * pl.col("steps") / pl.sum("steps"),
    )
    return pl.concat([waits.filter(~is_late), shared], how="vertical_relaxed")


def _summed(parts: list[pl.DataFrame]) -> pl.DataFrame:
    rows = pl.concat(parts, how="diagonal_relaxed").cast({"line": pl.Int64})
    return rows.group_by(_LINE).agg(pl.col(_SUMS).cast(pl.Float64).sum())


def _shares(recorded: pl.DataFrame) -> pl.DataFrame:
    """Each line's part of the device's time, where that is `known`."""
    launched = recorded.filter(pl.col("device_ns") > 0).drop_nulls("file")
    shares = launched.select(
        *_LINE,
        share=pl.col("device_ns") / pl.sum("device_ns"),
        backward_share=pl.col("device_backward_ns") / pl.sum("device_ns"),
    ).with_columns(known=True)
    unknown = pl.DataFrame({"known": [False] if shares.height else [False, True]})
    unknown = unknown.with_columns(function=pl.lit(WAITING), share=1.0, backward_share=0.0)
    return pl.concat([shares, unknown], how="diagonal_relaxed")


def _behind_ns(process: Outline, stretches: pl.DataFrame) -> pl.Series:
    """The part of each stretch in which a device still worked on earlier steps."""
    behind = union_of(process.table("step_device").select(start_ns="time_ns", end_ns="done_ns"))
    steps = process.steps.select("stage", "step", "start_ns", "end_ns")
    when = Intervals(ints(steps, "start_ns"), ints(steps, "end_ns"))
    steps = steps.with_columns(behind=covered(behind, when), length=when.length)
    # Stretches interleave, so one of several steps goes by those with no stretch to themselves.
    alone = stretches.filter(steps=1).select("stage", step="first_step")
    shared = steps.join(alone, on=["stage", "step"], how="anti")
    start, total = ints(stretches, "start_ns"), ints(stretches, "total_ns")
    found = covered(behind, Intervals(start, start + total))
    for (stage,), rows in shared.sort("step").group_by("stage"):
        several = ((stretches["stage"] == stage) & (stretches["steps"] > 1)).arg_true().to_numpy()
        first = np.searchsorted(rows["step"], stretches["first_step"][several])
        last = np.searchsorted(rows["step"], stretches["last_step"][several], "right")
        sums = (np.r_[0, np.cumsum(ints(rows, column))] for column in ("behind", "length"))
        part, whole = (running[last] - running[first] for running in sums)
        found[several] = total[several] * (part / np.maximum(whole, 1))
    return pl.Series(found)
