"""Runs torchblame's reading side in a child process, since Polars must stay out of this one."""

import os
import subprocess
import sys
from collections.abc import Sequence

from torchblame.errors import TorchblameError
from torchblame.record.hooking.shield import pass_on
from torchblame.record.settings import ENVIRONMENT_KEY

# The program may change `sys.executable`, as some do for multiprocessing.
_PYTHON = sys.executable


def read_in_child(
    arguments: Sequence[str], failure_id: str, stdout: int = subprocess.PIPE
) -> subprocess.CompletedProcess[str]:
    """Run a verb. If it fails, its last words are raised under `failure_id`."""
    inherited = {key: value for key, value in os.environ.items() if key != ENVIRONMENT_KEY}
    if stdout == subprocess.PIPE:  # Jupyter sets this, and the text may be going to a file
        inherited.pop("FORCE_COLOR", None)
    try:
        done = subprocess.run(
            # -P: a file of the user's in the working directory must not stand in for a library.
            [_PYTHON, "-P", "-m", "torchblame", *arguments],
            env=inherited,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        pass_on(error)
        raise TorchblameError(failure_id, f"cannot start {_PYTHON}: {error}") from error
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2].removeprefix("torchblame: ")
        raise TorchblameError(failure_id, last_line or f"exit status {done.returncode}")
    return done
