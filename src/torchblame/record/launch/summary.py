"""The summary at the end of `torchblame run`."""

import os
import subprocess
import sys
import time
from pathlib import Path

from torchblame.errors import TorchblameError, say
from torchblame.record.output.reader_process import read_in_child
from torchblame.record.settings import Settings
from torchblame.store.meta import ProcessMeta
from torchblame.store.runs import may_be_running, newest_run, runs_in

_WAIT_FOR_RANKS_S = 10.0
# After a failure the others may be stuck in a collective until this rank has gone.
_WAIT_AFTER_FAILURE_S = 1.5


def stderr_identity() -> list[int] | None:
    """In a process started without stderr, descriptor 2 may be any file of the program's."""
    try:
        status = os.fstat(2)
    except OSError:
        return None
    return [status.st_dev, status.st_ino] if sys.__stderr__ else None


def recorded_processes(settings: Settings) -> list[ProcessMeta]:
    """The main processes of the run that this launch's summary is about."""
    runs = [
        run
        for run in runs_in(Path(settings.out))
        # Ranks that are started by hand have the same launch id each time.
        if run.has_launch(settings.run_id) and run.end_ns >= settings.launched_ns
    ]
    return newest_run(runs).metas if runs else []


def print_summary(settings: Settings, failed: bool = False, aloud: bool = True) -> None:
    """Without `aloud`, only the page is written."""
    if not _wait_for_other_ranks(settings, failed):
        say(
            "warning [nothing-recorded]: no process of this run recorded anything. "
            "It must import torch, and be one of --ranks."
        )
        return
    arguments = ["report", settings.out, "--launch", settings.run_id]
    if settings.html:
        arguments += ["--html", settings.html]
    stdout = 2 if aloud and stderr_identity() else subprocess.DEVNULL
    try:
        messages = read_in_child(arguments, "summary-failed", stdout).stderr
    except TorchblameError as error:
        messages = (
            f"warning [summary-failed]: the summary failed ({error.message}). "
            f"The recording is in {settings.out}; `torchblame report` reads it."
        )
    for line in messages.splitlines() if aloud else ():
        say(line.removeprefix("torchblame: "))


def _wait_for_other_ranks(settings: Settings, failed: bool) -> list[ProcessMeta]:
    """Give them a moment to finish writing. A dead or slow rank is reported as far as it got."""
    deadline = time.monotonic() + (_WAIT_AFTER_FAILURE_S if failed else _WAIT_FOR_RANKS_S)
    while True:
        metas = recorded_processes(settings)
        if time.monotonic() > deadline or not any(map(_is_another_live_rank, metas)):
            return metas
        time.sleep(0.05)


def _is_another_live_rank(meta: ProcessMeta) -> bool:
    return meta.rank is not None and meta.pid != os.getpid() and may_be_running(meta)
