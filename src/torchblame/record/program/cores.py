"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Its affinity, or its cgroup's quota if that is less."""
    has_affinity = hasattr(os, "sched_getaffinity")
    allowed = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(math.floor(min([allowed, *_quotas(root)])), 1)


def bound_cores() -> list[int]:
    """Its affinity; empty where that is the whole machine."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return allowed if len(allowed) != os.cpu_count() else []


def _quotas(root: Path) -> Iterator[float]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for above in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / above
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            figures = " ".join(_read(folder / name) for name in names).split()
            if len(figures) == 2 and all(map(str.isdecimal, figures)) and int(figures[1]):
                yield int(figures[0]) / int(figures[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
