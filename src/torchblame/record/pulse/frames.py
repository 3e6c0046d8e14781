"""Reads every thread's Python stack in one go."""

import gc
import sys
from itertools import chain, compress, starmap
from operator import attrgetter, call
from types import FrameType
from typing import Any

from torchblame.record.pulse.samples import Place

_CALLER = attrgetter("f_back")
_PLACE = attrgetter("f_code.co_filename", "f_code.co_qualname", "f_lineno")


def read_stacks() -> dict[int, list[Place]]:
    """By `threading.get_ident()`, outermost first. A frame between two lines has None for one."""
    threads, has_caller, places = _read_at_once()
    stacks = [[place] for place in places[: len(threads)]]
    owners = list(stacks)  # for each frame, the stack that it is in
    for stack, called in zip(owners, has_caller, strict=False):
        if called:
            stack.append(places[len(owners)])
            owners.append(stack)
    return {thread: stack[::-1] for thread, stack in zip(threads, stacks, strict=True)}


def _read_at_once() -> tuple[list[int], list[bool], list[Place]]:
    """The threads; and their frames, the innermost of each first, and then the callers of those.

    It is all one call into C, so that no other thread runs meanwhile: a frame that we held as it
    returned would keep the program's tensors alive. For the same reason the collector is paused,
    which before Python 3.11.9 could also deadlock inside `sys._current_frames`.
    """
    innermost: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    collecting: list[bool] = []
    found: list[Any] = []
    columns = innermost, map(bool, map(_CALLER, frames)), map(_PLACE, frames)
    stages = chain(
        map(collecting.append, starmap(gc.isenabled, [()])),
        starmap(gc.disable, [()]),
        map(innermost.update, starmap(sys._current_frames, [()])),
        map(frames.extend, [innermost.values(), filter(None, map(_CALLER, frames))]),
        map(found.append, map(list, columns)),
        map(call, [frames.clear, innermost.clear]),
        map(call, compress([gc.enable], collecting)),
    )
    try:
        any(stages)  # each gives None
    except BaseException:
        if any(collecting):
            gc.enable()
        raise
    threads, has_caller, places = found
    return threads, has_caller, places
