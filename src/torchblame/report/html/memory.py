"""The page's view of memory, for each device."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.breakdowns.lines import PLACE
from torchblame.analysis.breakdowns.memory import holders_by_line
from torchblame.analysis.memory.results import DeviceMemory, Snapshot
from torchblame.analysis.model.run import Run
from torchblame.report.html.figures import Row, columns
from torchblame.report.html.lines import LineIndex

_HOLDERS = 100


def memory_lines(run: Run) -> Iterator[tuple[str, int]]:
    """The lines that the view points at."""
    for device in devices(run):
        failure = device.out_of_memory
        for moment in (device.peak_at, failure and failure.at):
            if moment and moment.file and moment.line:
                yield moment.file, moment.line
        for snapshot in (device.peak, failure and failure.live):
            yield from _holders(snapshot).select(PLACE).iter_rows() if snapshot else ()


def memory_views(run: Run, index: LineIndex) -> list[Row]:
    return [
        {
            "device": device.device,
            "rank": device.rank if run.ranks.height > 1 else None,
            "peak": _snapshot(device.peak, index),
            "peak_line": device.peak_at and index.id(device.peak_at.file, device.peak_at.line),
            "run_peak_bytes": device.run_peak_bytes,
            "reserved_bytes": device.reserved_bytes,
            "resident_bytes": device.resident_bytes,
            "curve": _curve(device),
            "failure": _failure(run, device.device, index),
        }
        for device in devices(run)
    ]


def devices(run: Run) -> list[DeviceMemory]:
    """Accelerators first: theirs is the memory that runs out."""
    found = run.memory.devices.values() if run.memory else []
    return sorted(found, key=lambda device: device.device == "cpu")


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
        "step": device.peak_at and device.peak_at.step,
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
    }
