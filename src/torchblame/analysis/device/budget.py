"""In the budget of a whole run, moves the time spent waiting for a device to the work waited for.

The pulse sees where the loop is, which may be any line that finds the device's queue full or needs
a result. The recorded steps say what each line costs by itself, and whose kernels fill the device.
"""

import numpy as np
import polars as pl

from torchblame.analysis.device.reduce import reduce_device
from torchblame.analysis.device.stretches import at_device_pace, device_times
from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.link.events import ints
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
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The stretches and their lines, with each wait in the steps and on the lines waited for.

    `lines` has `stretch` (a row of `stretches`), the line, `total_ns`, `backward_ns` and
    `variance`. `windows` are from `line_sums`.
    """
    marks = process.table("step_device")
    if marks.is_empty() or not stretches["steps"].sum():
        return stretches, lines
    nothing = lines.clear().select(*_LINE, **dict.fromkeys(_SUMS, 0.0)).clear()
    recorded = _summed([nothing, *windows]).with_columns(pl.col(_SUMS) / process.recorded_steps)
    facts = stretches.with_columns(
        device_times(process, stretches),
        stretch=pl.int_range(pl.len()),
        known=(pl.col("stage") == process.stage).fill_null(False),  # other stages' kernels are not
    )
    rows = _with_waits(lines, facts, recorded)
    waited = np.zeros(stretches.height)
    np.add.at(waited, ints(rows, "stretch"), rows["waited"].to_numpy())

    # The process does not end before the device is done, though the program may.
    done_ns = int(ints(marks, "done_ns").max())
    pool_ns = waited.sum() + max(done_ns - (process.meta.end_ns or done_ns), 0)
    short = (facts["paced_ns"] - (facts["total_ns"] - waited)).clip(0) * (facts["steps"] > 0)
    claims = short if short.sum() else facts["steps"]
    given = claims * (pool_ns / float(claims.sum()))

    moved = facts.select("stretch", "known", given=given).join(_shares(recorded), on="known")
    moved = moved.select(
        "stretch",
        *_LINE,
        total_ns=pl.col("given") * pl.col("share"),
        backward_ns=pl.col("given") * pl.col("backward_share"),
    )
    kept = 1 - pl.col("waited") / pl.col("total_ns").clip(1)
    rows = rows.with_columns(pl.col("total_ns", "backward_ns", "variance") * kept)
    found = pl.concat([rows.select(lines.columns), moved], how="diagonal_relaxed")
    return (
        at_device_pace(stretches, given - waited, facts["usual_pace_ns"]),
        found.group_by("stretch", *_LINE).sum().filter(pl.col("total_ns") > 0),
    )


def _with_waits(lines: pl.DataFrame, facts: pl.DataFrame, recorded: pl.DataFrame) -> pl.DataFrame:
    """Adds `waited`. It is never more than what a line takes beyond its own cost."""
    steps = pl.col("steps") * pl.col("known")
    rows = lines.join(facts.select("stretch", steps, "behind_ns"), on="stretch")
    rows = rows.join(recorded, on=_LINE, how="left", nulls_equal=True)
    own_ns = (pl.col("host_ns") - pl.col("launch_ns") - pl.col("sync_ns")).fill_null(0).clip(0)
    excess = (pl.col("total_ns") - own_ns * pl.col("steps")).clip(0)
    in_syncs = pl.min_horizontal(excess, pl.col("sync_ns").fill_null(0) * pl.col("steps"))
    rows = rows.with_columns(in_syncs=in_syncs, rest=excess - in_syncs)
    # While the device was behind, the lines with most time to explain are those that waited.
    rest, left = pl.col("rest"), pl.col("behind_ns") - pl.sum("in_syncs").over("stretch")
    taken = pl.min_horizontal(rest, (left - (rest.cum_sum().over("stretch") - rest)).clip(0))
    return rows.sort("rest", descending=True).with_columns(waited=pl.col("in_syncs") + taken)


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
