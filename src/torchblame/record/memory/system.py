"""What Linux says of a process's memory, and of the most that it may have."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchblame.record.hooking.shield import suppress
from torchblame.record.program.proc_file import ProcFile

LIMIT_KEY = "TORCHBLAME_MEMORY_LIMIT"
_UNITS = {"": 1, "B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_SIZE = re.compile(rf"(\d{{1,20}}(?:\.\d+)?) ?({'|'.join(_UNITS)})")
# Each version's limit, its use, and the keys in memory.stat of the cache that can be dropped.
_CGROUP_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")
_CGROUP_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


class Limit(NamedTuple):
    bytes: int
    available_bytes: int
    of: str


class Pages(NamedTuple):
    private_bytes: int
    shared_bytes: int  # written, and shared with another process


class OwnSize(ProcFile):
    """Of the process that made it, so not for use after a fork."""

    def __init__(self) -> None:
        super().__init__("/proc/self/statm")

    def read(self) -> int | None:
        """Bytes resident and backed by no file, so reading a memory-mapped dataset adds nothing."""
        pages = self.first_three()
        return (pages[1] - pages[2]) * mmap.PAGESIZE if pages else None

    def read_with_mapped(self) -> tuple[int, int] | None:
        """That, and the rest of the resident size."""
        pages = self.first_three()
        return ((pages[1] - pages[2]) * mmap.PAGESIZE, pages[2] * mmap.PAGESIZE) if pages else None


def pages_of(pid: int | str = "self") -> Pages | None:
    """Takes some milliseconds for each GiB."""
    figures = _figures(Path(f"/proc/{pid}/smaps_rollup"))
    if "Private_Dirty" not in figures:
        return None
    return Pages(figures["Private_Dirty"], figures["Shared_Dirty"])


def parse_size(text: str) -> int | None:
    size = _SIZE.fullmatch(text.strip())
    return int(float(size[1]) * _UNITS[size[2]]) or None if size else None


def tightest_limit(used_bytes: int, root: Path = Path("/")) -> Limit | None:
    """The one with the least left. `used_bytes` are this process's and its workers'."""
    limits = list(_cgroup_limits(root))
    machine = _figures(root / "proc/meminfo")
    if "MemAvailable" in machine:
        limits = [limit for limit in limits if limit.bytes < machine["MemTotal"]]
        limits.append(Limit(machine["MemTotal"], machine["MemAvailable"], "machine"))
    if stated := parse_size(os.environ.get(LIMIT_KEY, "")):
        limits.append(Limit(stated, max(stated - used_bytes, 0), "setting"))
    return min(limits, key=lambda limit: limit.available_bytes, default=None)


def _cgroup_limits(root: Path) -> Iterator[Limit]:
    """A parent's limit binds too. In a container, the group's own files are at the top."""
    for entry in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = entry.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, cache_keys = _CGROUP_V1 if controllers else _CGROUP_V2
        top, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
        for folder in (top / inner for inner in (group, *group.parents)):
            limit, use = _text(folder / limit_file).strip(), _text(folder / use_file).strip()
            if limit.isdecimal() and use.isdecimal() and int(limit) < 2**60:
                figures = _figures(folder / "memory.stat")
                used = int(use) - sum(figures.get(key, 0) for key in cache_keys)
                yield Limit(int(limit), max(int(limit) - used, 0), "cgroup")


def _figures(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[2:] == ["kB"] else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
