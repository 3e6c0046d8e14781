"""Memory over time: through one step, and from step to step."""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.blocks import live_at, live_curve
from torchblame.analysis.memory.ledger import Ledger
from torchblame.analysis.model.stages import PHASES
from torchblame.store.schema import NONE

_SLICES = 500


def counted_levels(ledger: Ledger) -> pl.DataFrame:
    """The recorder's own figures at the end of each step."""
    counted = ledger.table("step_memory").unique("time_ns", keep="last").sort("time_ns")
    live, size = pl.col("live_bytes", "peak_bytes"), pl.col("reserved_bytes").replace(NONE, None)
    on_cpu = pl.lit(ledger.device == "cpu")
    counted = counted.select(
        live.replace(NONE, None),
        "peak_stack",
        reserved_bytes=pl.when(~on_cpu).then(size),
        resident_bytes=pl.when(on_cpu).then(size),
        end_ns="time_ns",
    )
    if not ledger.whole:
        return counted
    # The allocator never saw memory-mapped weights, so its count lacks them.
    outside = live_curve(ledger.blocks.filter(~pl.col("seen")), pl.DataFrame())
    return counted.with_columns(live + live_at(outside, counted["end_ns"]))


def step_levels(ledger: Ledger, counted: pl.DataFrame) -> pl.DataFrame:
    """The stage's steps with their memory: as the recorder counted it, else from the ledger."""
    steps = ledger.process.steps.filter(
        pl.col("stage") == ledger.process.stage, pl.col("found_by") != "error"
    ).join(counted, on="end_ns", how="left", maintain_order="left")
    steps = steps.with_columns(own_bytes=pl.col("resident_bytes") - _mapped_bytes(ledger, steps))
    if ledger.curve.is_empty() or steps["live_bytes"].count():
        return steps
    from_ledger = pl.when("observed").then(live_at(ledger.curve, steps["end_ns"]))
    return steps.with_columns(live_bytes=from_ledger)


def _mapped_bytes(ledger: Ledger, steps: pl.DataFrame) -> pl.Series:
    """Reading a memory-mapped dataset raises the resident size, and is no sign of a leak."""
    known = ledger.process.table("memory_floors").drop_nulls("mapped_bytes").sort("time_ns")
    if known.is_empty():
        return pl.zeros(steps.height, pl.Int64, eager=True)
    sizes = np.interp(ints(steps, "end_ns"), ints(known, "time_ns"), ints(known, "mapped_bytes"))
    return pl.Series(sizes.astype(np.int64))


def through_step(
    ledger: Ledger, time_ns: int | None, phases: pl.DataFrame, limits: tuple[int, int]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The curve and the phases of the step around an instant; with no step, of the whole ledger.

    `phases` are `Linked.phases`, and the ledger is complete within `limits`.
    """
    start_ns = end_ns = 0
    if time_ns is not None:
        step, times = ledger.step_around(time_ns), ledger.allocs["time_ns"]
        if step.height:
            start_ns, end_ns = step.select("start_ns", "end_ns").row(0)
        elif len(times):
            start_ns, end_ns = times[0], times[-1]
        start_ns, end_ns = max(start_ns, limits[0]), min(end_ns, limits[1])

    ends = pl.Series("time_ns", [start_ns, end_ns] if end_ns > start_ns else [], pl.Int64)
    inside = ledger.curve.filter(pl.col("time_ns").is_between(start_ns, end_ns, closed="none"))
    curve = pl.concat([pl.DataFrame([ends, live_at(ledger.curve, ends)]), inside]).sort("time_ns")
    # Thinning keeps each slice's ends and extremes, so a spike or a plateau keeps its shape.
    part = (pl.col("time_ns") - start_ns) // ((end_ns - start_ns) // _SLICES + 1)
    row, size = pl.int_range(pl.len()), pl.col("bytes")
    keep = (row == size.arg_max()) | (row == size.arg_min()) | (row == 0) | (row == pl.len() - 1)

    def since_start(name: str) -> pl.Expr:
        return ((pl.col(f"{name}_ns") - start_ns) / 1e6).alias(f"{name}_ms")

    phases = phases.filter(pl.col("start_ns") >= start_ns, pl.col("end_ns") <= end_ns)
    name = pl.col("phase").replace_strict(dict(enumerate(PHASES)), return_dtype=pl.String)
    return (
        curve.filter(keep.over(part)).select(since_start("time"), size),
        phases.select(name.alias("name"), since_start("start"), since_start("end")),
    )
