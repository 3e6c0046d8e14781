"""A reader that loads its libraries while the program loads torch, and then waits to summarise.

Loading them is most of a short run's summary. It is only a head start: if the reader has left, or
fails, a fresh one does the work and explains. Its other end is `cli/standby.py`.
"""

import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence

# The descriptor of our end of the socket, and its inode: the program may close and reuse the first.
Standby = list[int]


def start(environment: Mapping[str, str]) -> Standby | None:
    import socket  # not at the top, which every process of the program loads before its own code
    import subprocess

    # Process 1 adopts orphans, and the program must have no child that it didn't start.
    if sys.platform != "linux" or os.getpid() == 1:
        return None
    try:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            if ours.fileno() <= 2:  # a standard stream is closed, and must stay so
                return None
            if not (middle := os.fork()):
                try:
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", "torchblame.cli.standby"],
                        env=environment,
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                    )
                finally:
                    os._exit(0)
            os.waitpid(middle, 0)
            descriptor = ours.detach()
    except OSError:
        return None
    return [descriptor, os.fstat(descriptor).st_ino]


def pass_on_exec(standby: Standby | None, passed: bool) -> None:
    if standby and _is_open(standby):
        os.set_inheritable(standby[0], passed)


def ask(standby: Standby | None, arguments: Sequence[str]) -> str | None:
    """Have it run a verb that prints to our stderr. Returns its messages, if it succeeded."""
    import socket

    if not standby or not _is_open(standby):
        return None
    with contextlib.suppress(OSError, ValueError), socket.socket(fileno=standby[0]) as line:
        line.setblocking(True)
        stderr = (socket.SOL_SOCKET, socket.SCM_RIGHTS, (2).to_bytes(4, sys.byteorder))
        # The program may have made SIGPIPE fatal.
        line.sendmsg([json.dumps(arguments).encode()], [stderr], socket.MSG_NOSIGNAL)
        with line.makefile("rb") as answer:
            return str(json.load(answer))
    return None


def _is_open(standby: Standby) -> bool:
    descriptor, inode = standby
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}") == f"socket:[{inode}]"
    except OSError:
        return False
