"""What a process's small files say of it right now. Reads no table, so it is cheap on any run."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from torchblame.store.group_state import GroupState, read_group_state
from torchblame.store.heartbeat import Heartbeat, heartbeat_path, worker_pids
from torchblame.store.meta import ProcessMeta


@dataclass
class Live:
    """A main process."""

    meta: ProcessMeta
    beat: Heartbeat | None = None  # None once it has ended in order
    written_ns: int = 0  # when the file system, by its own clock, took that heartbeat
    alive: bool | None = None  # None if that can't be seen from this host
    groups: GroupState | None = None
    workers: list[Heartbeat] = field(default_factory=list)

    @property
    def rank(self) -> int | None:
        """The heartbeat learns it before the first write."""
        return (
            self.meta.rank
            if self.meta.rank is not None or not self.beat
            else self.beat.process.rank
        )


def read_live(folder: Path, meta: ProcessMeta) -> Live:
    beat = None if meta.complete else _read_beat(heartbeat_path(folder))
    if beat is None:
        return Live(meta)
    workers = (_read_beat(heartbeat_path(folder, pid)) for pid in worker_pids(folder))
    live = Live(meta, beat, beat.wall_ns, _is_alive(beat), read_group_state(folder))
    live.workers = [worker for worker in workers if worker]
    with contextlib.suppress(OSError):
        live.written_ns = heartbeat_path(folder).stat().st_mtime_ns
    return live


def meta_from_heartbeat(folder: Path) -> ProcessMeta | None:
    """For a process that has written nothing else yet."""
    if (beat := _read_beat(heartbeat_path(folder))) is None:
        return None
    who = beat.process
    return ProcessMeta(
        id=who.id,
        recorder="native" if who.recorder == "native" else "portable",
        rank=who.rank,
        world_size=who.world_size,
        run_id=who.run_id,
        series=who.series,
        job=who.job,
        mode=0o600,
        masked=True,
        epoch_offset_ns=who.start_wall_ns,
        host=who.host,
        pid=who.pid,
    )


def _read_beat(path: Path) -> Heartbeat | None:
    with contextlib.suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Heartbeat)
    return None


def _is_alive(beat: Heartbeat) -> bool | None:
    if not os.path.exists("/proc/stat") or beat.process.host != os.uname().nodename:
        return None
    try:
        status = Path(f"/proc/{beat.process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        booted_s = int(Path("/proc/stat").read_bytes().partition(b"\nbtime ")[2].split()[0])
        started_s = booted_s + int(status[19]) / os.sysconf("SC_CLK_TCK")
    except (FileNotFoundError, ProcessLookupError):
        return False
    except (OSError, ValueError, IndexError):
        return None
    # One that began after the last heartbeat has only inherited the pid.
    return status[0] not in b"ZX" and started_s <= beat.wall_ns / 1e9 + 1
