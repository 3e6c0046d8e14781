"""Runs torchblame's reading side in a child process, since Polars must stay out of this one."""

import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from torchblame.errors import TorchblameError, say
from torchblame.record.launch import standby
from torchblame.record.settings import ENVIRONMENT_KEY, Settings
from torchblame.store.layout import launch_processes

# The reader makes many large arrays that live briefly. glibc would hand each back to the kernel,
# and faulting the next one in costs a fifth of a large report's time.
_READER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
_WAIT_FOR_RANKS_S = 10.0
# After a failure the others may be stuck in a collective until this rank has gone.
_WAIT_AFTER_FAILURE_S = 1.5


def _reader_environment() -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if key != ENVIRONMENT_KEY}
    return _READER_ENVIRONMENT | inherited


def with_standby(settings: Settings) -> Settings:
    """Get a reader ready for the summary."""
    return dataclasses.replace(settings, standby=standby.start(_reader_environment()))


def _run_torchblame(arguments: Sequence[str], stdout: int) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        # -P: a file of the user's in the working directory must not stand in for a library.
        [sys.executable, "-P", "-m", "torchblame", *arguments],
        env=_reader_environment(),
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )


def _failure_cause(done: subprocess.CompletedProcess[str]) -> str:
    last_line = done.stderr.strip().rpartition("\n")[2]
    return last_line.removeprefix("torchblame: ") or f"exit status {done.returncode}"


def read_in_child(arguments: Sequence[str], failure_id: str) -> str:
    try:
        done = _run_torchblame(arguments, stdout=subprocess.PIPE)
    except OSError as error:
        raise TorchblameError(failure_id, f"cannot start {sys.executable}: {error}") from error
    if done.returncode:
        raise TorchblameError(failure_id, _failure_cause(done))
    return done.stdout


def print_summary(settings: Settings, write_failed: bool = False) -> None:
    if not launch_processes(Path(settings.out), settings.run_id):
        if write_failed:
            return
        say(
            "warning [nothing-recorded]: no process of this run recorded anything. "
            "It must import torch, and be one of --ranks."
        )
        return
    arguments = ["report", settings.out, "--launch", settings.run_id]
    if settings.html:
        arguments += ["--html", settings.html]
    messages = standby.ask(settings.standby, arguments)
    if messages is None:
        messages = _summarise_afresh(arguments, settings.out)
    for line in messages.splitlines():
        say(line.removeprefix("torchblame: "))


def _summarise_afresh(arguments: Sequence[str], out: str) -> str:
    try:
        # In a process started without stderr, descriptor 2 may be any file of the program's.
        done = _run_torchblame(arguments, stdout=2 if sys.__stderr__ else subprocess.DEVNULL)
        if not done.returncode:
            return done.stderr
        cause = _failure_cause(done)
    except OSError as error:
        cause = str(error)
    return (
        f"warning [summary-failed]: the summary failed ({cause}). "
        f"The recording is in {out}; `torchblame report` reads it."
    )


def wait_for_other_ranks(settings: Settings, failed: bool) -> None:
    """Give them a moment to finish writing. A dead or slow rank is reported as far as it got."""
    deadline = time.monotonic() + (_WAIT_AFTER_FAILURE_S if failed else _WAIT_FOR_RANKS_S)
    while time.monotonic() < deadline:
        metas = launch_processes(Path(settings.out), settings.run_id)
        if all(meta.get("complete") or not _may_be_running(meta) for meta in metas):
            return
        time.sleep(0.05)


def _may_be_running(meta: dict[str, object]) -> bool:
    pid = meta.get("pid")
    if meta.get("rank") is None or not isinstance(pid, int) or pid == os.getpid():
        return False
    if os.name != "posix" or meta.get("host") != os.uname().nodename:
        return True
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
