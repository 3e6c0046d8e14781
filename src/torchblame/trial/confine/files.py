"""A copy of the machine's files, made as they are written: reads are real, writes go to scratch.

One overlay on `/` would be simplest, but in a user namespace the kernel refuses a folder that has
mounts under it. So such folders are rebuilt in scratch space, and each of the others gets an
overlay. A socket or a named pipe seen through an overlay leads nowhere.
"""

import collections
import contextlib
import fnmatch
import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping

from torchblame.trial.confine import kernel

# Not disks, terminals or InfiniBand, which is a network.
_DEVICES = ("null", "zero", "full", "random", "urandom")
_ACCELERATORS = ("nvidia*", "gdrdrv", "kfd", "dri", "dxg", "accel*", "neuron*")
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "fd/0",
    "stdout": "fd/1",
    "stderr": "fd/2",
    "ptmx": "pts/ptmx",
}
_LARGEST_COPIED_BYTES = 1 << 20
_SYSTEM_FOLDERS = ("/usr", "/etc", "/boot", "/lib", "/snap", "/nix")
_NOBODY = 65534
_MOST_ENTRIES_SEARCHED = 5000  # under each overlay


def listening_sockets() -> list[str]:
    """The paths of this network namespace's Unix sockets."""
    with open("/proc/net/unix", errors="surrogateescape") as file:
        names = {line.rstrip("\n").split(None, 7)[-1] for line in file}
    return [os.path.realpath(name) for name in names if name.startswith("/")]


def enter_copy(
    scratch: str, shared: str, paths: Iterable[str], sockets: list[str], texts: Mapping[str, str]
) -> None:
    """Make the copy this process's root. Only `shared` is the real folder in it.

    The program is likely to write near `paths`. `texts` stand in for the files that they name.
    """
    paths = [os.path.realpath(path) for path in paths]  # which also wakes an automounter
    kernel.keep_mounts_private()
    copy = _Copy(scratch, paths, sockets)
    copy.place("/")
    for path, text in texts.items():
        copy.substitute(path, text)
    kernel.bind(shared, copy.root + shared, writable=True)
    kernel.become_root(copy.root)


class _Copy:
    def __init__(self, scratch: str, paths: list[str], sockets: list[str]) -> None:
        self._paths = paths
        self._sockets = sockets
        self._mounts = dict(_mounts())
        self._above_mounts = {above for point in self._mounts for above in _folders_above(point)}
        self._numbers = itertools.count()
        self._space = scratch
        if not self._takes_overlays():  # NFS, or a container's own overlay
            kernel.mount("tmpfs", scratch, "size=25%")
        self.root = self._new_folder()
        kernel.bind(self.root, self.root, writable=True)

    def place(self, path: str) -> None:
        """Its counterpart in the copy is an empty folder so far."""
        target = self.root + path
        if path == "/proc":
            kernel.mount("proc", target, flags=kernel.NO_SUID | kernel.NO_DEVICES | kernel.NO_EXEC)
            for name in {"sys", "sysrq-trigger", "irq"} & set(os.listdir(target)):
                kernel.bind(f"{target}/{name}", f"{target}/{name}")
        elif path == "/sys":
            kernel.bind(path, target)
        elif path == "/dev":
            self._place_devices(target)
        elif path in self._above_mounts:
            self._rebuild(path)
        elif self._mounts.get(path) != "autofs" and os.access(path, os.X_OK):
            try:
                self._overlay(path, target, self._new_folder())
            except OSError:  # a file system that overlays don't support
                self._place_read_only(path, target)

    def substitute(self, path: str, text: str) -> None:
        stand_in = os.path.join(self._new_folder(), "file")
        with open(stand_in, "w", errors="surrogateescape") as file:
            file.write(text)
        kernel.bind(stand_in, self.root + os.path.realpath(path))

    def _rebuild(self, folder: str) -> None:
        try:
            names = set(os.listdir(folder))
        except OSError:  # it may still be passed through
            known = [*self._paths, *self._mounts]
            inside = (os.path.relpath(path, folder) for path in known if _is_under(path, folder))
            names = {path.partition("/")[0] for path in inside}
        for name in names:
            path = os.path.join(folder, name)
            target = self.root + path
            try:
                status = os.lstat(path)
            except OSError:
                continue
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(target)
                self.place(path)
            elif stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(path), target)
            elif stat.S_ISREG(status.st_mode):
                if status.st_size <= _LARGEST_COPIED_BYTES and os.access(path, os.R_OK | os.W_OK):
                    with contextlib.suppress(OSError):
                        shutil.copy2(path, target)
                else:
                    _touch(target)
                    kernel.bind(path, target)

    def _overlay(self, path: str, target: str, layers: str) -> None:
        upper, work = f"{layers}/upper", f"{layers}/work"
        os.mkdir(upper)
        os.mkdir(work)
        for folder in self._foreign_folders(path):
            os.makedirs(os.path.join(upper, os.path.relpath(folder, path)), exist_ok=True)
        os.chmod(upper, stat.S_IMODE(os.stat(path).st_mode) | 0o700)
        with contextlib.ExitStack() as stack:
            # By descriptor, since a name may hold the options' commas and colons.
            names = [_descriptor_path(folder, stack) for folder in (path, upper, work)]
            # `volatile`: unmounting would otherwise wait for the whole disk to be synced.
            options = "lowerdir={},upperdir={},workdir={},userxattr,volatile".format(*names)
            kernel.mount("overlay", target, options)

    def _foreign_folders(self, top: str) -> Iterator[str]:
        """Other owners' folders on the way to those that the user may write in.

        An overlay copies a folder before anything under it changes, and can't if its owner is
        unknown in the namespace. One that is in the upper layer from the start needs no copy.
        """
        if os.geteuid() == 0 or top in _SYSTEM_FOLDERS:
            return
        likely = [path for path in self._paths if _is_under(path, top)]
        for path in likely:
            on_the_way = (*_folders_above(path), path)
            yield from (p for p in on_the_way if _is_under(p, top) and _is_foreign_folder(p))
        pending, left = collections.deque([*likely, top]), _MOST_ENTRIES_SEARCHED
        while pending and left > 0:
            with contextlib.suppress(OSError), os.scandir(folder := pending.popleft()) as entries:
                for entry in itertools.islice(entries, _MOST_ENTRIES_SEARCHED // 5):
                    left -= 1
                    if not entry.is_dir(follow_symlinks=False) or entry.path == self._space:
                        continue
                    foreign = _is_foreign_folder(entry.path)
                    if foreign:
                        pending.append(entry.path)
                    if os.access(entry.path, os.W_OK):
                        yield entry.path if foreign else folder

    def _place_read_only(self, path: str, target: str) -> None:
        kernel.bind(path, target)
        for socket in self._sockets:
            if _is_under(socket, path) and os.path.exists(socket):
                kernel.bind(os.devnull, self.root + socket)

    def _place_devices(self, target: str) -> None:
        kernel.mount("tmpfs", target, "mode=755")
        for name in os.listdir("/dev"):
            if any(fnmatch.fnmatch(name, pattern) for pattern in (*_DEVICES, *_ACCELERATORS)):
                (os.mkdir if os.path.isdir(f"/dev/{name}") else _touch)(f"{target}/{name}")
                kernel.bind(f"/dev/{name}", f"{target}/{name}", writable=True)
        for name, destination in _LINKS.items():
            os.symlink(destination, f"{target}/{name}")
        os.mkdir(f"{target}/pts")
        kernel.mount("devpts", f"{target}/pts", "newinstance,ptmxmode=666")
        # Batches pass through it, so it stays in memory; and a dataset may be kept in it.
        os.mkdir(f"{target}/shm")
        kernel.mount("tmpfs", memory := self._new_folder())
        try:
            self._overlay("/dev/shm", f"{target}/shm", memory)
        except OSError:
            kernel.mount("tmpfs", f"{target}/shm")

    def _takes_overlays(self) -> bool:
        try:
            self._overlay(self._new_folder(), trial := self._new_folder(), self._new_folder())
            _touch(f"{trial}/file")
        except OSError:
            return False
        return True

    def _new_folder(self) -> str:
        os.mkdir(folder := f"{self._space}/{next(self._numbers)}")
        return folder


def _mounts() -> Iterator[tuple[str, str]]:
    """Each mount's place and kind. Of two in one place, the upper comes later."""
    with open("/proc/self/mountinfo", "rb") as file:
        for line in file:
            place = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4])
            yield os.fsdecode(place), line.partition(b" - ")[2].split()[0].decode()


def _folders_above(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


def _is_under(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip("/") + "/")


def _is_foreign_folder(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    # In the namespace, every owner but the user is shown as `nobody`.
    return stat.S_ISDIR(status.st_mode) and _NOBODY in (status.st_uid, status.st_gid)


def _descriptor_path(folder: str, stack: contextlib.ExitStack) -> str:
    descriptor = os.open(folder, os.O_PATH)
    stack.callback(os.close, descriptor)
    return f"/proc/self/fd/{descriptor}"


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY))
