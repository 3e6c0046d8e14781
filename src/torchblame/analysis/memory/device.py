"""One process's memory on one device: the peak, what holds it, the leaks and the failures."""

import polars as pl

from torchblame.analysis.memory.blocks import ALWAYS, NEVER, in_order, live_at, live_curve
from torchblame.analysis.memory.curves import counted_levels, step_levels, through_step
from torchblame.analysis.memory.cycles import find_cycles
from torchblame.analysis.memory.evaluation import GraphUse, find_idle_graphs
from torchblame.analysis.memory.fragmentation import find_fragmentation
from torchblame.analysis.memory.keepers import with_keepers
from torchblame.analysis.memory.leaks import find_leaks
from torchblame.analysis.memory.ledger import PLACE, Ledger
from torchblame.analysis.memory.results import DeviceMemory, OutOfMemory, Saving
from torchblame.analysis.memory.run_peak import Peak, find_run_peak, peak_at
from torchblame.analysis.memory.savings import find_savings
from torchblame.analysis.memory.unseen import unseen_blocks
from torchblame.analysis.memory.windows import Thinned, located
from torchblame.analysis.model.stages import Outline
from torchblame.store.schema import NONE

_BLAME = ["stack", "owner", "kind", "phase", "module"]


def analyse_device(
    process: Outline,
    device: str,
    thinned: Thinned,
    phases: pl.DataFrame,
    failures: pl.DataFrame,
    has_census: bool,
    graphs: GraphUse,
) -> tuple[DeviceMemory, pl.DataFrame]:
    """The device's figures, and its charges to lines and modules. `failures` are located `ooms`."""
    ledger = Ledger(process, device, thinned.allocs, thinned.storages, has_census)
    counted = counted_levels(ledger)
    steps = step_levels(ledger, counted)
    leaks, can_tell = find_leaks(ledger, steps)
    cycles = find_cycles(ledger, steps)
    # What the last collection has not reached yet is no leak.
    leaks = process.with_lines(leaks).join(cycles, on=PLACE, how="anti", maintain_order="left")
    unseen = unseen_blocks(ledger, steps, leaks, cycles)
    charges = [allocations(ledger.blocks)]
    if stretches := _telling_stretches(ledger, thinned.highs, failures):
        del ledger
        allocs = _restored(process, device, thinned.allocs, stretches)
        ledger = Ledger(process, device, allocs, thinned.storages, has_census)

    peak_ns = _peak_time(ledger)
    recorded = None if peak_ns is None else peak_at(ledger, peak_ns)
    peak = find_run_peak(ledger, counted, steps, unseen, recorded)
    whole = ledger.whole or ledger.has_totals
    if recorded and (live := recorded.blocks) is not None:
        # A window that saw the parameters made began with the program, or near enough.
        whole |= "parameters" in live["part"] and live["seen"].all()
    known = [each.blocks for each in (peak, recorded) if each and each.blocks is not None]
    charges += [live.select(*_BLAME, peak_bytes="bytes") for live in known[:1]]
    if can_tell:
        charges.append(leaks.select("stack", "owner", "growth_bytes"))

    reserved = pl.concat([counted["reserved_bytes"], pl.Series([thinned.reserved_bytes])])
    reserved_bytes = None if device == "cpu" else _largest(reserved)
    savings = _savings(ledger, steps, peak, recorded, graphs)
    if peak and reserved_bytes:
        savings += find_fragmentation(process, thinned.forced_growth, reserved_bytes, peak.bytes)
    leaks = leaks.group_by(PLACE, maintain_order=True).agg(
        pl.col("growth_bytes").sum(), pl.col("confirmed").any()
    )
    around = (s for s in stretches if peak_ns is not None and s[0] <= peak_ns < s[1])
    step_curve, step_phases = through_step(ledger, peak_ns, phases, next(around, (ALWAYS, NEVER)))
    memory = DeviceMemory(
        device=device,
        rank=ledger.rank,
        whole=whole,
        covers_run=ledger.whole or counted["peak_bytes"].count() > 0 or steps["observed"].all(),
        peak_bytes=peak.bytes if peak else None,
        peak_at=peak.at if peak else None,
        peak=peak.snapshot(ledger) if peak else None,
        recorded_peak=recorded.snapshot(ledger) if recorded else None,
        recorded_peak_at=recorded.at if recorded else None,
        reserved_bytes=reserved_bytes,
        resident_bytes=_largest(counted["resident_bytes"]),
        step_curve=step_curve,
        step_phases=step_phases,
        run_curve=steps.select(
            "step", "live_bytes", "peak_bytes", "reserved_bytes", "resident_bytes"
        ),
        leaks=with_keepers(ledger, leaks).select(
            pl.lit(ledger.rank).alias("rank"), pl.lit(device).alias("device"), "*"
        ),
        cycles=cycles.drop("stack"),
        savings=savings,
        out_of_memory=_out_of_memory(ledger, failures),
    )
    return memory, pl.concat(charges, how="diagonal_relaxed")


def _savings(
    ledger: Ledger, steps: pl.DataFrame, peak: Peak | None, recorded: Peak | None, graphs: GraphUse
) -> list[Saving]:
    savings: list[Saving] = []
    if recorded and recorded.time_ns is not None:
        savings += find_savings(ledger, recorded.time_ns)
    if peak and peak.time_ns is not None:
        floor_bytes = recorded.bytes if recorded and recorded.time_ns != peak.time_ns else 0
        # An evaluation that was recorded too is no floor, so a plain step's peak is taken.
        usual = steps["peak_bytes"].median()
        floor_bytes = min(floor_bytes, int(usual)) if isinstance(usual, float) else floor_bytes
        savings += find_idle_graphs(ledger, peak.time_ns, graphs, floor_bytes)
    return savings


def allocations(blocks: pl.DataFrame) -> pl.DataFrame:
    """The charges for making these blocks."""
    columns = [name for name in (*_BLAME, "name", "shapes", "step") if name in blocks.columns]
    return blocks.filter("recorded").select(*columns, alloc_bytes="bytes")


def _largest(values: pl.Series) -> int | None:
    largest = values.max()
    return largest if isinstance(largest, int) and largest > 0 else None


def _reported(ledger: Ledger) -> pl.DataFrame:
    """A step that failed is in no sum, but it is where the memory matters most."""
    parts = ledger.process.windows, ledger.failed_steps.filter("observed")
    return pl.concat(part.select("start_ns", "end_ns") for part in parts).sort("start_ns")


def _inside(curve: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    windows = windows.select(opens_ns="start_ns", closes_ns="end_ns")
    rows = curve.join_asof(windows, left_on="time_ns", right_on="opens_ns", check_sortedness=False)
    return rows.filter(pl.col("time_ns") <= pl.col("closes_ns")).select(curve.columns)


def _telling_stretches(
    ledger: Ledger, highs: pl.DataFrame, failures: pl.DataFrame
) -> list[tuple[int, int]]:
    """Where transient blocks matter: the reported peak, the run's, and the last failure."""
    if highs.is_empty():
        return []
    highs = highs.sort("time_ns")
    lasting = live_at(live_curve(ledger.blocks, pl.DataFrame()), highs["time_ns"])
    total = pl.col("total_bytes") * (ledger.device != "cpu")
    highs = highs.with_columns(bytes=pl.max_horizontal(pl.col("bytes") + lasting, total))
    chosen = [
        rows.filter(pl.col("bytes") == pl.max("bytes")).head(1)
        for rows in (_inside(highs, _reported(ledger)), highs)
    ]
    for time_ns in failures["time_ns"].tail(1):
        chosen.append(highs.filter(pl.col("start_ns") <= time_ns, pl.col("end_ns") > time_ns))
    return sorted(set(pl.concat(chosen).select("start_ns", "end_ns").rows()))


def _restored(
    process: Outline, device: str, allocs: pl.DataFrame, stretches: list[tuple[int, int]]
) -> pl.DataFrame:
    for start_ns, end_ns in stretches:
        again = located(process.linker.between(start_ns, end_ns), device).select(allocs.columns)
        time = pl.col("time_ns")
        allocs = pl.concat([allocs.filter(time < start_ns), again, allocs.filter(time >= end_ns)])
    return in_order(allocs)


def _peak_time(ledger: Ledger) -> int | None:
    """The first instant at which the recorded steps held the most."""
    curve, windows = ledger.curve, _reported(ledger)
    if curve.is_empty() or windows.is_empty():
        return None
    starts = windows.select(time_ns="start_ns", bytes=live_at(curve, windows["start_ns"]))
    curve = pl.concat([_inside(curve, windows), starts])
    return int(curve.filter(pl.col("bytes") == pl.max("bytes")).select(pl.min("time_ns")).item())


def _out_of_memory(ledger: Ledger, failures: pl.DataFrame) -> OutOfMemory | None:
    if failures.is_empty():
        return None
    time_ns, size, message, stack = failures.select("time_ns", "bytes", "message", "stack").row(-1)
    watching = ledger.whole or ledger.step_around(time_ns)["observed"].any()
    return OutOfMemory(
        device=ledger.device,
        at=ledger.moment(time_ns, stack),
        requested_bytes=None if size == NONE else size,
        message=message,
        count=failures.height,
        live=ledger.snapshot(ledger.live_blocks(time_ns)) if watching else None,
    )
