"""Tensor memory: what each line allocates, what is live at the peak, and what leaks."""

from dataclasses import asdict, replace
from typing import Any

import polars as pl

from torchblame.analysis.memory.device import allocations, analyse_device
from torchblame.analysis.memory.ledger import Ledger
from torchblame.analysis.memory.results import (
    PARTS,
    DeviceMemory,
    Memory,
    OutOfMemory,
    Snapshot,
)
from torchblame.analysis.model.stages import Kind, Linked, Notice, Part, Reduced

__all__ = ["Memory", "memory_json", "merge_memory", "reduce_memory"]

_TABLES = ("allocs", "storages", "step_memory", "ooms")


def reduce_memory(linked: Linked) -> Part | None:
    """`detail` is a list of `DeviceMemory`, or None for a worker, whose peak is its own affair."""
    ids = {id for name in _TABLES for id in linked.table(name)["device"].unique()}
    devices = linked.text(pl.Series(list(ids), dtype=pl.Int64)).drop_nulls().unique().sort()
    has_ledger = linked.meta.ledger != "none"
    if devices.is_empty():
        return None
    if linked.meta.role == "worker":
        made = [allocations(Ledger(linked, device)) for device in devices]
        return Part(None, pl.concat(made)) if has_ledger else None
    memories, charged = zip(*(analyse_device(linked, device) for device in devices), strict=True)
    charges = pl.concat(charged, how="diagonal_relaxed") if has_ledger else None
    return Part(list(memories), charges, _limits(linked, list(memories)))


def _limits(linked: Linked, memories: list[DeviceMemory]) -> list[Notice]:
    notices = []
    fullest = max(memories, key=lambda memory: memory.peak_bytes or 0)
    if fullest.peak and not fullest.whole and not linked.process.tables["storages"].num_rows:
        message = (
            f"memory on {fullest.device} counts only the blocks that the trace saw allocated "
            "or freed, so the true peak is higher. Record with `torchblame run` for all of it."
        )
        notices.append(Notice("memory-partial", message))
    if linked.meta.ledger != "none" and _misses_threads(linked):
        message = (
            "memory allocated by other threads than the training loop's is not covered. "
            "The native recorder covers every thread on the CPU."
        )
        notices.append(Notice("memory-threads", message))
    return notices


def _misses_threads(linked: Linked) -> bool:
    if linked.meta.memory_threads == "all":
        return False
    ops = linked.ops
    busy = ops["thread"].filter(ops["recorded"] & (ops["kind"] == Kind.FORWARD)).unique()
    return bool(set(busy) - {linked.loop_thread, *linked.table("allocs")["thread"].unique()})


def merge_memory(processes: list[Reduced]) -> Memory | None:
    ranks: list[DeviceMemory] = [m for p in processes for m in p.details.get("memory") or []]
    if not ranks:
        return None
    ranks.sort(key=lambda memory: (memory.rank, memory.device))
    names = sorted({memory.device for memory in ranks})
    leaks = (
        pl.concat([memory.leaks for memory in ranks], how="vertical_relaxed")
        .sort("growth_bytes", descending=True, maintain_order=True)
        .unique(["device", "file", "line"], keep="first", maintain_order=True)
    )
    return Memory(
        devices={name: _highest([m for m in ranks if m.device == name]) for name in names},
        ranks=ranks,
        leaks=leaks,
        out_of_memory=[memory.out_of_memory for memory in ranks if memory.out_of_memory],
    )


def _highest(ranks: list[DeviceMemory]) -> DeviceMemory:
    overall = max(ranks, key=lambda memory: memory.run_peak_bytes or 0)
    fullest = max(ranks, key=lambda memory: memory.peak_bytes or 0)
    # One rank comes in several pieces after a restart, or from a trace's windows.
    pieces = [memory.run_curve for memory in ranks if memory.rank == fullest.rank]
    return replace(
        fullest,
        run_curve=pl.concat(pieces, how="vertical_relaxed"),
        run_peak_bytes=overall.run_peak_bytes,
        run_peak_at=overall.run_peak_at,
        reserved_bytes=max(memory.reserved_bytes or 0 for memory in ranks) or None,
        resident_bytes=max(memory.resident_bytes or 0 for memory in ranks) or None,
    )


def memory_json(memory: Memory | None) -> dict[str, Any] | None:
    """The `memory` key of the JSON report."""
    if memory is None:
        return None
    return {
        name: {
            "peak_bytes": device.peak_bytes,
            "reserved_bytes": device.reserved_bytes,
            **_parts_json(device.peak),
            "peak_at": asdict(device.peak_at) if device.peak_at else None,
            "run_peak_bytes": device.run_peak_bytes,
            "run_peak_at": asdict(device.run_peak_at) if device.run_peak_at else None,
            "resident_bytes": device.resident_bytes,
            "out_of_memory": [_failure_json(f) for f in memory.out_of_memory if f.device == name],
        }
        for name, device in memory.devices.items()
    }


def _parts_json(snapshot: Snapshot | None) -> dict[str, int | None]:
    return {f"{part}_bytes": snapshot.parts[part] if snapshot else None for part in PARTS}


def _failure_json(failure: OutOfMemory) -> dict[str, Any]:
    live = failure.live
    return {
        **asdict(failure.at),
        "requested_bytes": failure.requested_bytes,
        "message": failure.message,
        "count": failure.count,
        "live_bytes": live.bytes if live else None,
        **_parts_json(live),
        "holders": live.holders.to_dicts() if live else None,
    }
