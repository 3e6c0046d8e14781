"""Prints the summary of a command that ends without one: it was killed, or was not Python.

The watcher is no child of the command, shares neither its process group nor its terminal's
session, and takes no signal but SIGKILL. A file in the recording says that a summary is still owed;
whoever removes it prints the summary.
"""

import contextlib
import os
import select
import signal
import sys
import time
from pathlib import Path

from torchblame.record.launch.summary import print_summary
from torchblame.record.settings import Settings

_POLL_S = 0.1


def expect_summary(settings: Settings) -> None:
    _reminder(settings).touch()


def dismiss(settings: Settings) -> bool:
    """Returns whether the summary was still owed."""
    try:
        _reminder(settings).unlink()
    except OSError:
        return False
    return True


def start(settings: Settings) -> None:
    """Watch this process, which is about to become the command."""
    pid = os.getpid()
    if pid == 1:  # it would adopt the watcher, and its end is the end of all
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with contextlib.suppress(OSError):
            expect_summary(settings)
            if not (middle := os.fork()):
                try:
                    os.setsid()
                    if not os.fork():
                        _watch(pid, settings)
                finally:
                    os._exit(0)
            os.waitpid(middle, 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reminder(settings: Settings) -> Path:
    return Path(settings.out, f".summary-owed-{settings.series}")


def _watch(pid: int, settings: Settings) -> None:
    # Others may be waiting for the command to close a pipe, or to release a lock.
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1) if settings.stderr else (0, 1, 2):
        os.dup2(nothing, stream)
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)
    with contextlib.suppress(ProcessLookupError):
        _wait_for_end(pid)
    if dismiss(settings):
        print_summary(settings)


def _wait_for_end(pid: int) -> None:
    """A zombie has ended: its parent may be reading our stderr to the end before it waits."""
    if sys.platform != "linux":
        ending = select.kevent(pid, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_EXIT)
        select.kqueue().control([ending], 1)
        return
    try:
        select.select([os.pidfd_open(pid)], [], [])
    except (AttributeError, OSError):  # an older kernel, or a sandbox
        with contextlib.suppress(FileNotFoundError):
            while Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z":
                time.sleep(_POLL_S)
