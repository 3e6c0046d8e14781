"""The page's view of memory, for each device."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.breakdowns.lines import PLACE
from torchblame.analysis.breakdowns.memory import all_leaks, holders_by_line
from torchblame.analysis.findings.memory import MEMORY_IDS
from torchblame.analysis.memory.results import DeviceMemory, Snapshot
from torchblame.analysis.model.run import Run
from torchblame.analysis.plan.advice import advice
from torchblame.report.html.figures import Row, columns
from torchblame.report.html.lines import LineIndex
from torchblame.report.terminal.host_memory import summary

_HOLDERS = 100


def memory_lines(run: Run) -> Iterator[tuple[str, int]]:
    """The lines that the view points at."""
    for device in devices(run):
        failure = device.out_of_memory
        for moment in (device.peak_at, failure and failure.at):
            if moment and moment.file and moment.line:
                yield moment.file, moment.line
        for snapshot in (device.fullest_seen, failure and failure.live):
            yield from _holders(snapshot).select(PLACE).iter_rows() if snapshot else ()
        for leak in _leaks(run, device.device):
            places = (leak["file"], leak["line"]), (leak["kept_file"], leak["kept_line"])
            yield from (place for place in places if place[0])


def memory_views(run: Run, index: LineIndex) -> list[Row]:
    return [
        {
            "device": device.device,
            "rank": device.rank if run.ranks.height > 1 else None,
            "peak_bytes": device.peak_bytes,
            "peak": _snapshot(device.fullest_seen, index),
            "peak_line": (at := device.peak_at) and index.id(at.file, at.line),
            "peak_step": at and at.step,
            "peak_seen": device.peak is not None,
            "peak_estimated": bool(device.peak and device.peak.estimated_bytes),
            "peak_floor": device.peak_is_floor,
            "whole_run": device.covers_run,
            "recorded_peak_bytes": _lower_recorded_peak(device),
            "leaks": [_leak(leak, index) for leak in _leaks(run, device.device)],
            "reserved_bytes": device.reserved_bytes,
            "curve": _curve(device),
            "failure": _failure(run, device.device, index),
            "host": _host(run) if device.device == "cpu" else None,
            "finding_ids": MEMORY_IDS,
        }
        for device in devices(run)
    ]


def devices(run: Run) -> list[DeviceMemory]:
    """Accelerators first: theirs is the memory that runs out."""
    found = run.memory.devices.values() if run.memory else []
    return sorted(found, key=lambda device: device.device == "cpu")


def _lower_recorded_peak(device: DeviceMemory) -> int | None:
    recorded = None if device.peaks_in_recorded_steps else device.recorded_peak
    return recorded.bytes if recorded else None


def _leaks(run: Run, device: str) -> list[Row]:
    leaks = all_leaks(run.memory).filter(device=device) if run.memory else pl.DataFrame()
    return leaks.head(_HOLDERS).to_dicts()


def _leak(leak: Row, index: LineIndex) -> Row:
    return {
        "line": index.id(leak["file"], leak["line"]),
        "kept_line": index.id(leak["kept_file"], leak["kept_line"]),
        **{key: leak[key] for key in ("kept_in", "kind", "growth_bytes")},
    }


def _host(run: Run) -> Row | None:
    """The rank with the least left."""
    if not run.memory or not run.memory.hosts:
        return None
    host = run.memory.hosts[0]
    curve = host.curve.select("own_bytes", total_bytes=host.totals, ms=pl.col("time_ms").round())
    return {
        "summary": summary(host, run.ranks.height > 1),
        "killed": host.killed,
        "limit_bytes": host.limit_bytes,
        **columns(curve),
    }


def _holders(snapshot: Snapshot) -> pl.DataFrame:
    parts = pl.col("parts").list.join(", ").str.replace_all("_", " ")
    return holders_by_line(snapshot).head(_HOLDERS).with_columns(parts)


def _snapshot(snapshot: Snapshot | None, index: LineIndex) -> Row | None:
    if snapshot is None:
        return None
    holders = _holders(snapshot)
    return {
        "bytes": snapshot.bytes,
        "parts": [
            {"name": part.replace("_", " "), "bytes": size} for part, size in snapshot.parts.items()
        ],
        "lines": holders.select(index.ids(holders), "bytes", "parts").to_dicts(),
    }


def _curve(device: DeviceMemory) -> Row | None:
    if device.step_curve.height < 2:
        return None
    points = device.step_curve.select("bytes", ms=pl.col("time_ms").round(4))
    return {
        "step": device.recorded_peak_at and device.recorded_peak_at.step,
        **columns(points),
        "phases": device.step_phases.to_dicts(),
    }


def _failure(run: Run, device: str, index: LineIndex) -> Row | None:
    failures = run.memory.out_of_memory if run.memory else []
    failure = next((each for each in failures if each.device == device), None)
    if failure is None:
        return None
    return {
        "rank": failure.at.rank if run.ranks.height > 1 else None,
        "step": failure.at.step,
        "line": index.id(failure.at.file, failure.at.line),
        "requested_bytes": failure.requested_bytes,
        "live": _snapshot(failure.live, index),
        "advice": advice(run) if failure is failures[0] else None,
    }
