"""Where built libraries are kept, and which of them are safe to load."""

import hashlib
import os
import stat
import tempfile
from pathlib import Path

_SUFFIX = ".so"


def cache_folders() -> list[Path]:
    """In order of preference. The last is for a read-only home."""
    folders = []
    if chosen := os.environ.get("TORCHBLAME_CACHE"):
        folders.append(Path(chosen).absolute())
    else:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folders += [Path(base, "torchblame")] if os.path.isabs(base) else []
    return [*folders, Path(tempfile.gettempdir(), f"torchblame-{os.geteuid()}")]


def is_private(path: Path) -> bool:
    """Whether only this user, or root, could have put what is there."""
    path = path.resolve()
    for level, place in enumerate([path, *path.parents]):
        status = place.stat()
        if status.st_uid not in (0, os.geteuid()):
            return False
        # In a sticky folder such as /tmp, others can add entries but not replace ours.
        sticky = level > 0 and status.st_mode & stat.S_ISVTX
        if _others_can_write(status) and not sticky:
            return False
    return True


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    import grp
    import pwd

    # Many systems give each user a group of their own, and make folders writable by it.
    try:
        group, owner = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid)
    except KeyError:
        return True
    return group.gr_name != owner.pw_name or bool(set(group.gr_mem) - {owner.pw_name})


def library_name(key: str, content: bytes) -> str:
    """The name carries a checksum, since loading a damaged library would crash the process."""
    return f"{key}-{hashlib.sha256(content).hexdigest()[:16]}{_SUFFIX}"


def find_library(folder: Path, key: str, trusted: bool = False) -> Path | None:
    try:
        for path in sorted(folder.glob(f"{key}-*{_SUFFIX}")):
            if (trusted or is_private(path)) and path.name == library_name(key, path.read_bytes()):
                return path.resolve()
    except OSError:
        pass
    return None


def writable_folder() -> Path | None:
    for folder in cache_folders():
        try:
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            if is_private(folder):
                return folder
        except OSError:
            continue
    return None
