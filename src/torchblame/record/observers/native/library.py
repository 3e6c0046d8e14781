"""Loads the built observer, and checks it against the running interpreter."""

import functools
import importlib.util
import sys
import traceback
from array import array
from importlib.machinery import ExtensionFileLoader
from typing import Any

from torchblame.record.observers.native.build import NativeUnavailable, built_library

_MODULE_NAME = "_torchblame_native"


@functools.cache
def load_library() -> Any:
    path = str(built_library())
    loader = ExtensionFileLoader(_MODULE_NAME, path)
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path, loader=loader)
    assert spec is not None
    try:
        library = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise NativeUnavailable(
            f"the native observer does not load ({error}). Delete it and run `torchblame doctor`."
        ) from error
    if not _reads_frames_rightly(library):
        raise NativeUnavailable(
            "the native observer misreads this Python's frames, so its headers do not match the "
            "interpreter. Install the matching ones, then run `torchblame doctor`."
        )
    return library


def _reads_frames_rightly(library: Any) -> bool:
    (functions, lines), stack = (
        library.read_own_frames(),
        list(traceback.walk_stack(sys._getframe())),
    )
    seen = list(zip(functions, array("i", lines), strict=True))
    expected = [(frame.f_code.co_qualname, line) for frame, line in stack]
    # This frame has moved on between the two readings.
    return len(seen) == len(expected) and seen[0][0] == expected[0][0] and seen[1:] == expected[1:]
