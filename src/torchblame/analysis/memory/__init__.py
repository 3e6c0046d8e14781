"""What each line allocates, what is live at the peak, and what leaks, tensors or not."""

from dataclasses import dataclass, replace

import polars as pl

from torchblame.analysis.memory.as_json import host_memory_json, memory_json
from torchblame.analysis.memory.device import allocations, analyse_device
from torchblame.analysis.memory.evaluation import GraphUse, graph_use
from torchblame.analysis.memory.host import analyse_host
from torchblame.analysis.memory.results import (
    DeviceMemory,
    HostMemory,
    Memory,
)
from torchblame.analysis.memory.windows import Thinned, device_rows, joined, located, thin
from torchblame.analysis.model.analysis import Analysis, Job
from torchblame.analysis.model.stages import Kind, Linked, Notice, Outline, Part

__all__ = ["MEMORY", "Memory", "host_memory_json", "memory_json"]


@dataclass(frozen=True)
class WindowMemory:
    ledgers: dict[str, Thinned]  # by device
    failures: dict[str, pl.DataFrame]  # `ooms`, with the stack to blame
    phases: pl.DataFrame
    busy_threads: set[int]
    allocating_threads: set[int]
    graphs: GraphUse


@dataclass(frozen=True)
class ProcessMemory:
    devices: list[DeviceMemory]
    host: HostMemory | None


def _reduce(linked: Linked) -> Part[WindowMemory]:
    tables = ("allocs", "storages", "step_memory", "ooms")
    ids = {id for name in tables for id in linked.table(name)["device"].unique()}
    devices = linked.text(pl.Series(list(ids), dtype=pl.Int64)).drop_nulls().unique().sort()
    ledgers, failures, charges = {}, {}, []
    for device in devices:
        if linked.meta.role == "worker":  # whose peak is its own affair
            charges.append(allocations(located(linked, device)))
            continue
        ledgers[device], transient = thin(linked, device)
        charges.append(allocations(transient))
        ooms = device_rows(linked, "ooms", device).filter(linked.owns(pl.col("time_ns")))
        if ooms.height:
            failures[device] = linked.locate(ooms.with_columns(thread=linked.loop_thread))
    ops = linked.ops
    busy = ops["thread"].filter(ops["recorded"] & (ops["kind"] == Kind.FORWARD)).unique()
    allocating = linked.table("allocs")["thread"].unique()
    detail = WindowMemory(
        ledgers, failures, linked.phases, set(busy), set(allocating), graph_use(linked)
    )
    return Part(detail, pl.concat(charges) if charges and linked.meta.ledger != "none" else None)


def _gather(process: Outline, windows: list[WindowMemory]) -> Part[ProcessMemory]:
    devices = sorted({device for window in windows for device in window.ledgers})
    if not devices:
        return Part(ProcessMemory([], analyse_host(process, None)))
    has_census = any(ledger.storages.height for w in windows for ledger in w.ledgers.values())
    phases = pl.concat(window.phases for window in windows)
    graphs = GraphUse(
        {stack for window in windows for stack in window.graphs.built},
        {stack for window in windows for stack in window.graphs.ran_backward},
    )
    memories, charges = [], []
    for device in devices:
        thinned = joined([w.ledgers.pop(device) for w in windows if device in w.ledgers])
        failed = [window.failures[device] for window in windows if device in window.failures]
        failures = (pl.concat(failed) if failed else process.table("ooms").clear()).sort("time_ns")
        memory, charged = analyse_device(
            process, device, thinned, phases, failures, has_census, graphs
        )
        memories.append(memory)
        charges.append(charged)
    has_ledger = process.meta.ledger != "none"
    charged_all = pl.concat(charges, how="diagonal_relaxed") if has_ledger else None
    cpu = next((memory for memory in memories if memory.device == "cpu"), None)
    found = ProcessMemory(memories, analyse_host(process, cpu))
    return Part(found, charged_all, _limits(process, windows, memories, has_census))


def _limits(
    process: Outline, windows: list[WindowMemory], memories: list[DeviceMemory], has_census: bool
) -> list[Notice]:
    notices = []
    fullest = max(memories, key=lambda memory: memory.peak_bytes or 0)
    if fullest.peak and not fullest.whole and not has_census:
        message = (
            f"memory on {fullest.device} counts only the blocks that the trace saw allocated "
            "or freed, so the true peak is higher. Record with `torchblame run` for all of it."
        )
        notices.append(Notice("memory-partial", message))
    if process.meta.ledger != "none" and _misses_threads(process, windows):
        message = (
            "memory allocated by other threads than the training loop's is not covered. "
            "The native recorder covers every thread on the CPU."
        )
        notices.append(Notice("memory-threads", message))
    return notices


def _misses_threads(process: Outline, windows: list[WindowMemory]) -> bool:
    busy = {thread for window in windows for thread in window.busy_threads}
    covered = {thread for window in windows for thread in window.allocating_threads}
    return process.meta.memory_threads != "all" and bool(busy - covered - {process.loop_thread})


def _merge(job: Job, details: list[ProcessMemory]) -> Memory | None:
    ranks = [memory for process in details for memory in process.devices]
    hosts = [process.host for process in details if process.host]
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
        hosts=sorted(hosts, key=lambda host: (not host.killed, host.available_bytes)),
    )


MEMORY = Analysis(name="memory", reduce=_reduce, gather=_gather, merge=_merge, charges_workers=True)


def _highest(ranks: list[DeviceMemory]) -> DeviceMemory:
    fullest = max(ranks, key=lambda memory: memory.peak_bytes or 0)
    # One rank comes in several pieces after a restart.
    pieces = [memory.run_curve for memory in ranks if memory.rank == fullest.rank]
    return replace(
        fullest,
        run_curve=pl.concat(pieces, how="vertical_relaxed"),
        reserved_bytes=max(memory.reserved_bytes or 0 for memory in ranks) or None,
        resident_bytes=max(memory.resident_bytes or 0 for memory in ranks) or None,
    )
