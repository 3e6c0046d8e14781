"""Starts a program so that every Python process in it records itself.

This process becomes the program, so the pid, signals, terminal and exit status are the program's
own, and nothing is relayed. `boot/sitecustomize.py`, found through PYTHONPATH, is all that differs.
"""

import dataclasses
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
from torchblame.record.job import is_first_rank, shared_launch_id
from torchblame.record.launch import summary, watcher
from torchblame.record.settings import ENVIRONMENT_KEY, Settings
from torchblame.store.layout import RUNS_FOLDER, unique_name

_BOOT_FOLDER = str(Path(__file__).parent / "boot")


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
    command = [sys.executable, *_interpreter_flags(), *arguments]
    if os.name != "posix":
        become_command(command, settings)
    pid = os.getpid()
    _replace_process(
        sys.executable, command, dataclasses.replace(settings, root_pid=pid, reporter_pid=pid)
    )


def become_command(command: Sequence[str], settings: Settings) -> NoReturn:
    """The outermost Python in it will print the summary, or failing that the watcher."""
    program = shutil.which(command[0])
    if program is None:
        raise TorchblameError(
            "command-not-found",
            f"cannot run {command[0]}: there is no such program. "
            "To run a Python script, leave out the `--`.",
        )
    settings = dataclasses.replace(
        settings, command_pid=os.getpid(), stderr=summary.stderr_identity()
    )
    try:
        if os.name != "posix":
            _run_as_child(command, settings)
        if is_first_rank():
            watcher.start(settings)
        _replace_process(program, command, settings)
    except OSError as error:
        watcher.dismiss(settings)
        raise TorchblameError(
            "command-not-found", f"cannot run {command[0]}: {error.strerror}. Check the command."
        ) from error


def _replace_process(program: str, command: Sequence[str], settings: Settings) -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    # Python ignores these for itself, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, list(command), _environment(settings))


def _run_as_child(command: Sequence[str], settings: Settings) -> NoReturn:
    """For Windows, which can't replace a process. Its console gives Ctrl-C to the child too."""
    signal.signal(signal.SIGINT, lambda *_: None)
    watcher.expect_summary(settings)
    status = subprocess.call(command, env=_environment(settings), close_fds=False)
    if watcher.dismiss(settings) and is_first_rank():
        summary.print_summary(settings)
    sys.exit(status)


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
