"""Starts a program so that every Python process in it records itself.

The program is run by a real `python`, not emulated: `boot/sitecustomize.py`, found through
PYTHONPATH, is all that differs.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from torchblame.errors import TorchblameError
from torchblame.record.launch import standby
from torchblame.record.launch.summary import print_summary, with_standby
from torchblame.record.program.job import rank_from_environment, shared_launch_id
from torchblame.record.settings import ENVIRONMENT_KEY, Settings
from torchblame.store.layout import RUNS_FOLDER, unique_name

_BOOT_FOLDER = str(Path(__file__).parent / "boot")
CAN_REPLACE_PROCESS = os.name == "posix"


def choose_place(out: str | os.PathLike[str] | None) -> tuple[str, str]:
    """The recording's folder, and the id of this launch in it."""
    launch = shared_launch_id() or unique_name()
    return os.path.abspath(out or Path(RUNS_FOLDER, launch)), launch


def check_writable(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise TorchblameError(
            "out-unwritable",
            f"cannot write a recording in {folder}: {error.strerror}. "
            "Choose another folder with --out.",
        ) from error


def become_python(arguments: Sequence[str], settings: Settings) -> NoReturn:
    """Replace this process, so that its pid, signals and exit status are the program's own."""
    command = [sys.executable, *_interpreter_flags(), *arguments]
    if not CAN_REPLACE_PROCESS:
        supervise(command, settings)
    place = rank_from_environment()
    if not (place and place[0]):
        settings = with_standby(settings)
        standby.pass_on_exec(settings.standby, True)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os.execve(sys.executable, command, _environment(settings))


def supervise(command: Sequence[str], settings: Settings) -> NoReturn:
    """Run a command that may start many processes, then summarise them all."""
    if shutil.which(command[0]) is None:
        raise TorchblameError(
            "command-not-found",
            f"cannot run {command[0]}: there is no such program. "
            "To run a Python script, leave out the `--`.",
        )
    try:
        child = subprocess.Popen(command, env=_environment(settings), close_fds=False)
    except OSError as error:
        raise TorchblameError(
            "command-not-found", f"cannot run {command[0]}: {error.strerror}. Check the command."
        ) from error

    def forward(number: int, _frame: object) -> None:
        # A terminal sends Ctrl-C to the whole foreground group, the child included.
        if number != signal.SIGINT or not _in_foreground():
            child.send_signal(number)

    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), forward)
    settings = with_standby(settings)
    status = child.wait()
    print_summary(settings)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _in_foreground() -> bool:
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _environment(settings: Settings) -> dict[str, str]:
    paths = [_BOOT_FOLDER]
    if inherited := os.environ.get("PYTHONPATH"):
        paths += [path for path in inherited.split(os.pathsep) if path != _BOOT_FOLDER]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), ENVIRONMENT_KEY: settings.encode()}


def _interpreter_flags() -> list[str]:
    """`python -u -m torchblame run …` runs the program with `-u`."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if before[-1:] != ["-m"]:
        return []
    # These would keep Python from loading the recorder.
    return [flag for flag in before[:-1] if flag not in ("-E", "-I", "-S")]
