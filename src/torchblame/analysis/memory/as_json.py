"""The keys `memory` and `host_memory` of the JSON report."""

from dataclasses import asdict
from typing import Any

from torchblame.analysis.memory.results import PARTS, HostMemory, Memory, OutOfMemory, Snapshot

_MOST_HOLDERS = 100


def memory_json(memory: Memory | None) -> dict[str, Any] | None:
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
            "run_peak": device.run_peak and _snapshot_json(device.run_peak),
            "resident_bytes": device.resident_bytes,
            "leaks": memory.leaks.filter(device=name).drop("device").to_dicts(),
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


def _snapshot_json(live: Snapshot) -> dict[str, Any]:
    holders = live.holders.head(_MOST_HOLDERS).to_dicts()
    return {**_parts_json(live), "estimated_bytes": live.estimated_bytes, "holders": holders}


def host_memory_json(memory: Memory | None) -> list[dict[str, Any]] | None:
    hosts = sorted(memory.hosts, key=lambda host: host.rank) if memory else []
    return [_host_json(host) for host in hosts] or None


def _host_json(host: HostMemory) -> dict[str, Any]:
    return {
        **vars(host),
        "peak_bytes": host.totals.max(),
        "curve": host.curve.to_dicts(),
        "leaks": host.leaks.to_dicts(),
        "worker_copy": host.worker_copy and asdict(host.worker_copy),
    }
