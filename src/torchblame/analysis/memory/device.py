"""One process's memory on one device: the peak, what holds it, the leaks and the failures."""

import polars as pl

from torchblame.analysis.memory.blocks import live_at
from torchblame.analysis.memory.curves import counted_levels, step_levels, through_step
from torchblame.analysis.memory.leaks import find_leaks
from torchblame.analysis.memory.ledger import PLACE, Ledger
from torchblame.analysis.memory.results import DeviceMemory, Moment, OutOfMemory
from torchblame.analysis.model.stages import Linked
from torchblame.store.schema import NONE

_BLAME = ["stack", "owner", "kind", "phase", "module"]


def analyse_device(linked: Linked, device: str) -> tuple[DeviceMemory, pl.DataFrame]:
    """The device's figures, and its charges to lines and modules."""
    ledger = Ledger(linked, device)
    counted = counted_levels(ledger)
    steps = step_levels(ledger, counted)
    charges = [allocations(ledger)]

    peak = peak_at = None
    whole = ledger.whole or ledger.has_totals
    peak_ns = _peak_time(ledger)
    if peak_ns is not None:
        live = ledger.live_blocks(peak_ns)
        peak, peak_at = ledger.snapshot(live), ledger.moment(peak_ns)
        # A window that saw the parameters made began with the program, or near enough.
        whole |= bool(peak.parts["parameters"]) and live["seen"].all()
        charges.append(live.select(*_BLAME, peak_bytes="bytes"))

    leaks, can_tell = find_leaks(ledger, steps)
    if can_tell:
        charges.append(leaks.select("stack", "owner", "growth_bytes"))

    run_peak_bytes, run_peak_at = _run_peak(ledger, counted)
    reserved = pl.concat([counted["reserved_bytes"], ledger.allocs["reserved_bytes"]])
    step_curve, step_phases = through_step(ledger, peak_ns)
    memory = DeviceMemory(
        device=device,
        rank=ledger.rank,
        whole=whole,
        peak=peak,
        peak_at=peak_at,
        run_peak_bytes=run_peak_bytes,
        run_peak_at=run_peak_at,
        reserved_bytes=None if device == "cpu" else _largest(reserved),
        resident_bytes=_largest(counted["resident_bytes"]),
        step_curve=step_curve,
        step_phases=step_phases,
        run_curve=steps.select(
            "step", "live_bytes", "peak_bytes", "reserved_bytes", "resident_bytes"
        ),
        leaks=linked.with_lines(leaks)
        .group_by(PLACE, maintain_order=True)
        .agg(pl.col("growth_bytes").sum(), pl.col("confirmed").any())
        .select(pl.lit(ledger.rank).alias("rank"), pl.lit(device).alias("device"), "*"),
        out_of_memory=_out_of_memory(ledger),
    )
    return memory, pl.concat(charges, how="diagonal_relaxed")


def allocations(ledger: Ledger) -> pl.DataFrame:
    return ledger.blocks.select(*_BLAME, "op", "step", alloc_bytes="bytes").filter(
        ledger.blocks["recorded"]
    )


def _largest(values: pl.Series) -> int | None:
    largest = values.max()
    return largest if isinstance(largest, int) and largest > 0 else None


def _peak_time(ledger: Ledger) -> int | None:
    """The first instant at which the recorded steps held the most."""
    curve, ends = ledger.curve, ["start_ns", "end_ns"]
    # A step that failed is in no sum, but it is where the memory matters most.
    failed = ledger.failed_steps.filter("observed")
    windows = pl.concat([ledger.linked.windows.select(ends), failed.select(ends)])
    if curve.is_empty() or windows.is_empty():
        return None
    inside = curve.join_asof(
        windows.sort("start_ns"), left_on="time_ns", right_on="start_ns", check_sortedness=False
    ).filter(pl.col("time_ns") <= pl.col("end_ns"))
    starts = windows.select(time_ns="start_ns", bytes=live_at(curve, windows["start_ns"]))
    curve = pl.concat([inside.select("time_ns", "bytes"), starts])
    return int(curve.filter(pl.col("bytes") == pl.max("bytes")).select(pl.min("time_ns")).item())


def _run_peak(ledger: Ledger, counted: pl.DataFrame) -> tuple[int | None, Moment | None]:
    in_ledger, in_steps = _largest(ledger.curve["bytes"]), _largest(counted["peak_bytes"])
    if in_steps is not None and in_steps > (in_ledger or 0):
        end_ns, stack = counted.filter(peak_bytes=in_steps).select("end_ns", "peak_stack").row(0)
        return in_steps, ledger.moment(end_ns - 1, stack)
    if in_ledger is None:
        return None, None
    return in_ledger, ledger.moment(ledger.curve.filter(bytes=in_ledger)["time_ns"][0])


def _out_of_memory(ledger: Ledger) -> OutOfMemory | None:
    failures = ledger.table("ooms").sort("time_ns")
    if failures.is_empty():
        return None
    last = failures.tail(1).with_columns(thread=ledger.linked.loop_thread)
    time_ns, size, message = last.select("time_ns", "bytes", "message").row(0)
    watching = ledger.whole or ledger.step_around(time_ns)["observed"].any()
    return OutOfMemory(
        device=ledger.device,
        at=ledger.moment(time_ns, ledger.linked.locate(last)["stack"].item()),
        requested_bytes=None if size == NONE else size,
        message=message,
        count=failures.height,
        live=ledger.snapshot(ledger.live_blocks(time_ns)) if watching else None,
    )
