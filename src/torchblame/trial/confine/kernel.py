"""The system calls that Python 3.11 doesn't wrap."""

import ctypes
import functools
import os

NEW_MOUNTS, NEW_IPC, NEW_USERS = 0x0002_0000, 0x0800_0000, 0x1000_0000
NEW_PIDS, NEW_NETWORK = 0x2000_0000, 0x4000_0000
NO_SUID, NO_DEVICES, NO_EXEC = 2, 4, 8
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x4_0000
_DETACH = 2
_SET_CHILD_SUBREAPER = 36
_MOUNT_SETATTR = 442  # on every architecture
_AT_FDCWD, _AT_RECURSIVE, _ATTR_READ_ONLY = -100, 0x8000, 1


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(name: str, about: str, *arguments: object) -> None:
    passed = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    if getattr(_libc(), name)(*passed) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{about}: {os.strerror(number)}")


def unshare(flags: int) -> None:
    _call("unshare", "making namespaces", flags)


def mount(kind: str, target: str, options: str = "", flags: int = 0) -> None:
    name = kind.encode()
    _call("mount", f"mounting {kind}", name, os.fsencode(target), name, flags, options.encode())


def bind(source: str, target: str, writable: bool = False) -> None:
    """With all that is mounted under `source`."""
    path = os.fsencode(target)
    _call("mount", f"binding {source}", os.fsencode(source), path, None, _BIND | _RECURSIVE, None)
    if not writable:
        attributes = (ctypes.c_uint64 * 4)(_ATTR_READ_ONLY)
        arguments = (_AT_FDCWD, path, _AT_RECURSIVE, attributes, ctypes.sizeof(attributes))
        _call("syscall", f"making {source} read-only", _MOUNT_SETATTR, *arguments)


def keep_mounts_private() -> None:
    _call("mount", "separating mounts", None, b"/", None, _RECURSIVE | _PRIVATE, None)


def become_root(folder: str) -> None:
    """The old root is let go, so that no path leads back to it."""
    os.chdir(folder)
    _call("pivot_root", "changing the root", b".", b".")
    _call("umount2", "leaving the old root", b".", _DETACH)
    os.chdir("/")


def adopt_orphans() -> None:
    _call("prctl", "adopting orphans", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
