"""Where things are in a recording's folder. Light enough for the launcher to import."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

RUNS_FOLDER = "torchblame-runs"
META_FILE = "process.json"
HEARTBEAT_FILE = "heartbeat.json"
WRITES_FILE = "writes.jsonl"
TABLE_SUFFIX = ".arrows"
# Begins `ProcessMeta.job` where the ranks are dealt out anew at each restart.
ELASTIC_JOB = "elastic-"


def process_folders(recording: Path) -> list[Path]:
    return sorted(meta.parent for meta in recording.glob(f"*/{META_FILE}"))


def newest_recording(runs: Path = Path(RUNS_FOLDER)) -> Path | None:
    changed = []
    for name in (META_FILE, HEARTBEAT_FILE):
        for path in runs.glob(f"*/*/{name}"):
            with contextlib.suppress(FileNotFoundError):  # its process has just ended
                changed.append((path.stat().st_mtime_ns, path))
    return max(changed)[1].parent.parent if changed else None


def unique_name() -> str:
    """Sorts by time. A pid alone repeats across hosts and restarts."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _descriptions(recording: Path) -> Iterator[tuple[Path, dict[str, object]]]:
    """Each process's folder and its description as plain JSON, passing over unreadable ones."""
    for folder in process_folders(recording):
        with contextlib.suppress(FileNotFoundError, PermissionError, json.JSONDecodeError):
            yield folder, json.loads((folder / META_FILE).read_bytes())


def link_process(recording: Path, process_id: str, other: Path) -> None:
    """Make a process and its workers part of another folder too, without copying them."""
    other.mkdir(parents=True, exist_ok=True)
    for folder, meta in _descriptions(recording):
        if process_id in (meta.get("id"), meta.get("parent")):
            (other / folder.name).symlink_to(folder, target_is_directory=True)
