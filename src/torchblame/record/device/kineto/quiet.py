"""Keeps the log lines that our use of torch's profiler would cause off the program's stderr."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator

import torch

from torchblame.record.hooking.shield import suppress

_ABOVE_ALL_KINETO_LEVELS = "6"
_ERRORS_ONLY = 2


@contextlib.contextmanager
def kineto_silenced() -> Iterator[None]:
    """Kineto reads its level once, at first use. Otherwise it logs each start and stop."""
    chosen = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", _ABOVE_ALL_KINETO_LEVELS)
    try:
        yield
    finally:
        if not chosen:
            del os.environ["KINETO_LOG_LEVEL"]


@functools.cache
def _log_level() -> ctypes.c_int | None:
    """c10's, which has no Python binding. Builds with glog keep it under another name."""
    for symbol in ("_ZN3fLI17FLAGS_minloglevelE", "FLAGS_caffe2_log_level"):
        with suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), symbol)
    return None


class LoggedWarnings:
    """torch warns of a trace that was prepared but never begun, of each CUDA event in one, and,
    while memory is profiled, of the first free of an older block and each 1000th."""

    def __init__(self) -> None:
        self._program_level: int | None = None

    def hold_back(self) -> None:
        """The program's too, so no longer than needed."""
        level = _log_level()
        if level is not None and level.value < _ERRORS_ONLY:
            self._program_level, level.value = level.value, _ERRORS_ONLY

    def allow(self) -> None:
        level = _log_level()
        if level is not None and self._program_level is not None:
            level.value, self._program_level = self._program_level, None
