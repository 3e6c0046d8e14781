"""Acts before `os.exec*` replaces the process, which skips every exit handler.

An audit hook would see it coming too, but it slows every `id()` for good, and misses a failure.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchblame.record.hooking.patches import Patches, hide_frame
from torchblame.record.settings import ENVIRONMENT_KEY

# Told whether the new program will record too. Returns what to do if the exec fails.
Action = Callable[[bool], Callable[[], None]]


def before_exec(action: Action) -> Callable[[], None]:
    """Returns a function that calls the watch off. The other `os.exec*` all call these two."""
    patches = Patches()
    for name in ("execv", "execve"):
        patches.replace(os, name, functools.partial(_watched, action))
    return patches.undo


def _watched(action: Action, execute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(execute)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("path", "argv", "env"), args, strict=False)) | kwargs
        path = given.get("path")
        go_on = None
        if _may_run(path):  # `execvp` tries every folder on PATH
            go_on = action(_is_our_python(path) and _has_settings(given.get("env", os.environ)))
        try:
            return execute(*args, **kwargs)
        except BaseException as error:
            if go_on:
                go_on()
            hide_frame(error)
            raise

    return call


def _may_run(path: object) -> bool:
    if isinstance(path, str | bytes | os.PathLike):
        return os.path.isfile(path) and os.access(path, os.X_OK)
    return isinstance(path, int)


def _is_our_python(path: Any) -> bool:
    """This environment's interpreter, or a script that names it, such as torchrun."""
    if isinstance(path, int):
        return False
    python = os.path.join(os.path.dirname(sys.executable), "python")
    try:
        with open(path, "rb") as file:
            named = file.read(1024).startswith(b"#!" + os.fsencode(python))
    except (PermissionError, FileNotFoundError):
        named = False
    return named or os.path.abspath(os.fsdecode(path)).startswith(python)


def _has_settings(environment: object) -> bool:
    return isinstance(environment, Mapping) and ENVIRONMENT_KEY in environment
