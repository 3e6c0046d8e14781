"""The process that confines one run, outlives it, and clears up. Run as `python -m`.

Its standard input is a lifeline: when that closes, because `try` has said so or has been killed,
everything in the run is killed. It has a session of its own, so no terminal's signal reaches it.

    keeper ── owner of the namespaces ── their process 1 ── the command
"""

import contextlib
import fcntl
import json
import os
import pwd
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torchblame.trial.confine import files, kernel
from torchblame.trial.confine.order import Order, remove_tree

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_NOT_STARTED, _KILLED = 127, 128 + signal.SIGKILL


def main() -> NoReturn:
    order = Order(**json.loads(sys.stdin.buffer.readline()))
    os.mkdir(order.scratch, 0o700)
    try:
        status = _run_confined(order) if order.confined else _run_unconfined(order)
    finally:
        remove_tree(order.scratch)
        if os.getppid() != order.parent:
            remove_tree(order.workspace)
    os._exit(status)


def _run_confined(order: Order) -> int:
    ours, theirs = socket.socketpair()
    sockets, texts = files.listening_sockets(), _local_names(order.network)

    def own_namespaces() -> int:
        ours.close()
        spaces = kernel.NEW_USERS | kernel.NEW_MOUNTS | kernel.NEW_PIDS | kernel.NEW_IPC
        kernel.unshare(spaces if order.network else spaces | kernel.NEW_NETWORK)
        theirs.send(b".")
        if not theirs.recv(1):
            return _NOT_STARTED
        return _wait_for(_fork(be_first_process, order))

    def be_first_process() -> int:
        """When it ends, the kernel kills every other process in its namespace."""
        _when_lifeline_closes(lambda: os._exit(_KILLED))
        folder = os.getcwd()
        if not order.network:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        files.enter_copy(order.scratch, order.shared, [folder, *order.paths], sockets, texts)
        os.chdir(folder)
        command = _start(order)
        return _wait_for(command.pid)

    owner = _fork(own_namespaces, order)
    theirs.close()
    with ours:
        if ours.recv(1):
            try:
                _keep_identities(owner)
                ours.send(b".")
            except OSError as error:
                _refuse(order, f"mapping the user: {error.strerror}")
    return _wait_for(owner)


def _keep_identities(pid: int) -> None:
    """Root keeps every user's and group's, so as to reach all files. Others may keep their own."""
    is_root = os.geteuid() == 0
    if not is_root:
        Path(f"/proc/{pid}/setgroups").write_text("deny")
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        known = (line.split() for line in Path("/proc/self", name).read_text().splitlines())
        ranges = [(first, count) for first, _, count in known] if is_root else [(str(own), "1")]
        Path(f"/proc/{pid}", name).write_text("".join(f"{n} {n} {count}\n" for n, count in ranges))


def _local_names(network: bool) -> dict[str, str]:
    """torchrun looks up this machine's name, and torch the user's. No daemon will answer."""
    added = {}
    if not network:
        added["/etc/hosts"] = f"127.0.0.1 {socket.gethostname()} localhost\n"
    with contextlib.suppress(KeyError):
        added["/etc/passwd"] = ":".join(map(str, pwd.getpwuid(os.geteuid()))) + "\n"
    texts = {}
    for path, line in added.items():
        with contextlib.suppress(OSError):
            texts[path] = line + Path(path).read_text(errors="surrogateescape")
    return texts


def _run_unconfined(order: Order) -> int:
    if sys.platform == "linux":
        kernel.adopt_orphans()
    try:
        command = _start(order)
    except OSError as error:
        _refuse(order, str(error))
        return _NOT_STARTED

    def kill_group() -> None:
        with contextlib.suppress(OSError):
            os.killpg(command.pid, signal.SIGKILL)

    _when_lifeline_closes(kill_group)
    status = _wait_for(command.pid)
    kill_group()
    # Those that left the group, as torchrun's ranks do, become ours as their parents die.
    while children := _children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return status


def _children() -> list[int]:
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(file.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(file.parent.name))
    return found


def _start(order: Order) -> subprocess.Popen[bytes]:
    with contextlib.suppress(OSError):  # if memory runs out, the trial dies before a real run
        Path("/proc/self/oom_score_adj").write_text("1000")
    return subprocess.Popen(
        order.command, env=order.environment, stdin=subprocess.DEVNULL, start_new_session=True
    )


def _when_lifeline_closes(act: Callable[[], None]) -> None:
    def watch() -> None:
        os.read(0, 1)
        act()

    threading.Thread(target=watch, daemon=True).start()


def _fork(body: Callable[[], int], order: Order) -> int:
    if pid := os.fork():
        return pid
    status = _NOT_STARTED
    try:
        status = body()
    except OSError as error:
        _refuse(order, f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    except Exception as error:
        _refuse(order, repr(error))
    finally:
        os._exit(status)


def _refuse(order: Order, reason: str | None) -> None:
    Path(order.refusal).write_text(reason or "no reason was given", errors="replace")


def _wait_for(pid: int) -> int:
    """Its status as a shell gives it. Orphans that end meanwhile are reaped."""
    while (ended := os.wait())[0] != pid:
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    main()
