"""Where things are in a recording's folder. Light enough for the launcher to import."""

import os
import time
from pathlib import Path

RUNS_FOLDER = "torchblame-runs"
META_FILE = "process.json"
TABLE_SUFFIX = ".arrows"


def process_folders(recording: Path) -> list[Path]:
    return sorted(meta.parent for meta in recording.glob(f"*/{META_FILE}"))


def is_recording(path: Path) -> bool:
    return path.is_dir() and bool(process_folders(path))


def newest_recording(runs: Path = Path(RUNS_FOLDER)) -> Path | None:
    metas = list(runs.glob(f"*/*/{META_FILE}"))
    return max(metas, key=lambda meta: meta.stat().st_mtime_ns).parent.parent if metas else None


def unique_name() -> str:
    """Sorts by time. A pid alone repeats across hosts and restarts."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
