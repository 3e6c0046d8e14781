"""Sends events to `try`. Each is written at once, since a run ends by being killed."""

import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import FrameType

from torchblame.trial.brief import EVENTS_SUFFIX, Site

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PLUMBING = ("torch", "torchblame", "contextlib", "functools")


class Outbox:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def send(self, kind: str, **fields: object) -> None:
        # Opened each time: the program may fork, or close descriptors that it doesn't know.
        with open(f"{self._folder}/{os.getpid()}{EVENTS_SUFFIX}", "a") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")


def frames() -> Iterator[FrameType]:
    """The caller's, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def site_of(frame: FrameType) -> Site:
    code = frame.f_code
    line, end_line, _, end_column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
    file = code.co_filename
    installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    in_library = installed or file.startswith((_STANDARD_LIBRARY, "<frozen "))
    library = package_of(frame) if in_library else None
    return Site(os.path.abspath(file), line or frame.f_lineno, end_line, end_column, library)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def calling_site() -> Site | None:
    """Where the program, or a library of its, has called torch."""
    for frame in frames():
        if package_of(frame) not in _PLUMBING:
            site = site_of(frame)
            # Lightning wraps DataLoader's constructor, to remember its arguments.
            if not (site.library and frame.f_code.co_name == "wrapper"):
                return site
    return None
