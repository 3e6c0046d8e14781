"""A small file that says where a process is now. It needs nothing else of the recording.

Each rank and DataLoader worker replaces its own every `BEAT_NS`, and removes it when it ends in
order. So one that has stopped changing is of a process that was killed or frozen or, on the
portable recorder, of one whose stuck thread holds the GIL. `csrc/core/pulse.h` writes it too.
"""

import contextlib
import os
import stat
from pathlib import Path
from typing import Literal

import msgspec

from torchblame.store.layout import META_FILE

BEAT_NS = 1_500_000_000
_MAIN_FILE, _WORKER_PREFIX, _SUFFIX = "heartbeat.json", "heartbeat-", ".json"


class Identity(msgspec.Struct, kw_only=True):
    id: str  # of the main process, as in `ProcessMeta`; a worker has its parent's
    run_id: str
    series: str = ""
    job: str = ""
    start_wall_ns: int = 0  # the program's start, in Unix time
    role: Literal["main", "worker"]
    recorder: str
    rank: int | None
    world_size: int | None
    worker: int | None = None  # its number in the DataLoader, once it has been asked for a batch
    host: str
    pid: int
    stdlib: str  # the folder, to tell its frames from the program's
    thread_names: dict[int, str] = {}


class Frame(msgspec.Struct):
    file: str
    line: int
    function: str
    unchanged_ns: int  # how long it and its callers have been seen where they are


class Thread(msgspec.Struct):
    id: int
    cpu_ns: int | None  # time on a core so far; it grows while a thread computes, or spins
    stack: list[Frame]  # outermost first; of a very deep one, the innermost 200

    @property
    def unchanged_ns(self) -> int:
        """Small for a thread that is moving."""
        return self.stack[-1].unchanged_ns if self.stack else 0


class Heartbeat(msgspec.Struct, kw_only=True):
    process: Identity
    wall_ns: int  # Unix time, on that host's clock
    # None at first. Then the loop's stage, or "between"; in a worker, "fetching" or "waiting".
    stage: str | None = None
    steps: int  # of all stages; in a worker, batches
    last_step_wall_ns: int | None  # when the last one ended
    longest_pause_ns: int | None  # the longest time so far from one step's end to the next one's
    resident_bytes: int | None
    loop_thread: int
    threads: list[Thread]  # none under --no-stacks

    @property
    def loop(self) -> Thread | None:
        return next((thread for thread in self.threads if thread.id == self.loop_thread), None)


def heartbeat_path(folder: Path, worker_pid: int | None = None) -> Path:
    """`folder` is the main process's, for its workers too."""
    return folder / (f"{_WORKER_PREFIX}{worker_pid}{_SUFFIX}" if worker_pid else _MAIN_FILE)


def worker_pids(folder: Path) -> list[int]:
    names = (path.stem.removeprefix(_WORKER_PREFIX) for path in _worker_files(folder))
    return [int(name) for name in names if name.isdecimal()]


def write_heartbeat(path: Path, heartbeat: msgspec.Struct) -> None:
    """No more readable than the recording beside it."""
    mode = 0o600
    with contextlib.suppress(OSError):
        mode = stat.S_IMODE((path.parent / META_FILE).stat().st_mode)
    draft = f"{path}.draft"
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(msgspec.json.encode(heartbeat))
    os.replace(draft, path)


def heartbeat_files(folder: Path) -> list[Path]:
    """A main process's and its workers', with any drafts."""
    return list(folder.glob("heartbeat*.json*"))


def _worker_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_WORKER_PREFIX}*{_SUFFIX}"))
