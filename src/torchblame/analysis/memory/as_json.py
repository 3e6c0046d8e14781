"""The keys `memory` and `host_memory` of the JSON report."""

from dataclasses import asdict
from typing import Any

from torchblame.analysis.memory.results import (
    PARTS,
    DeviceMemory,
    HostMemory,
    Memory,
    Moment,
    OutOfMemory,
    Snapshot,
)

_MOST_HOLDERS = 100
_LASTING_PARTS = ("parameters", "optimizer_state", "cublas_workspace")


def memory_json(memory: Memory | None) -> dict[str, Any] | None:
    if memory is None:
        return None
    return {
        name: {
            "peak_bytes": device.peak_bytes,
            "reserved_bytes": device.reserved_bytes,
            **_peak_parts_json(device),
            "peak_at": _moment_json(device.peak_at),
            "holders": _holders_json(device.peak),
            "estimated_bytes": device.peak.estimated_bytes if device.peak else None,
            "covers_run": device.covers_run,
            "recorded_peak": _recorded_peak_json(device),
            "run_peak_bytes": device.peak_bytes,
            "run_peak_at": _moment_json(device.peak_at),
            "resident_bytes": device.resident_bytes,
            "leaks": memory.leaks.filter(device=name).drop("device").to_dicts(),
            "out_of_memory": [_failure_json(f) for f in memory.out_of_memory if f.device == name],
        }
        for name, device in memory.devices.items()
    }


def _parts_json(snapshot: Snapshot | None) -> dict[str, int | None]:
    return {f"{part}_bytes": snapshot.parts[part] if snapshot else None for part in PARTS}


def _peak_parts_json(device: DeviceMemory) -> dict[str, int | None]:
    """Where only the total was followed, what lasts from step to step is still known."""
    recorded, at = device.recorded_peak, device.peak_at
    if device.peak or not (recorded and at and device.peak_bytes) or at.step == 0:
        return _parts_json(device.peak)
    known = {f"{part}_bytes": recorded.parts[part] for part in _LASTING_PARTS}
    other = device.peak_bytes - sum(size or 0 for size in known.values())
    return {**_parts_json(None), **known, "other_bytes": other}


def _moment_json(at: Moment | None) -> dict[str, Any] | None:
    return asdict(at) if at else None


def _holders_json(live: Snapshot | None) -> list[dict[str, Any]] | None:
    return live.holders.head(_MOST_HOLDERS).to_dicts() if live else None


def _recorded_peak_json(device: DeviceMemory) -> dict[str, Any] | None:
    if not (live := device.recorded_peak):
        return None
    at = _moment_json(device.recorded_peak_at)
    return {"bytes": live.bytes, "at": at, **_parts_json(live), "holders": _holders_json(live)}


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
