"""What `try` and the keeper of a run agree on."""

import contextlib
import os
import shutil
import stat
from typing import NamedTuple


class Order(NamedTuple):
    """The first line of the keeper's standard input, as JSON."""

    command: list[str]
    environment: dict[str, str]
    parent: int  # the pid of `try`
    workspace: str  # removed by the keeper if `try` has gone
    scratch: str  # takes this run's writes
    shared: str  # the one real folder that the command can write in
    refusal: str  # a file for the reason why the command was not started
    paths: list[str]  # near which it is likely to write
    confined: bool
    network: bool


def remove_tree(top: str) -> None:
    """Also the folders that an overlay, or the program, has made unreadable."""
    for folder, inner, _ in os.walk(top):
        for path in (os.path.join(folder, name) for name in inner):
            with contextlib.suppress(OSError):
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    os.chmod(path, 0o700)
    shutil.rmtree(top, ignore_errors=True)
