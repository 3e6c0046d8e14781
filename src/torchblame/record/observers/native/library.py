"""Loads the observer's two libraries, and checks the core against the running interpreter."""

import functools
import importlib.util
import os
import sys
import traceback
from array import array
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType

from torchblame.record.observers.native.build import NativeUnavailable, built_libraries
from torchblame.record.protocols import COMPILER_ENTRIES

_MODULE_NAME = "_torchblame_native"


@functools.cache
def load_core() -> ModuleType:
    """Connected to the bridge. Its functions have their types in the module `core`."""
    core_path, bridge_path = built_libraries()
    core = _import(core_path)
    if not _reads_frames_rightly(core):
        raise NativeUnavailable(
            "the native observer misreads this Python's frames, so its headers do not match the "
            "interpreter. Install the matching ones, then run `torchblame doctor`."
        )
    try:
        core.connect(os.fsencode(bridge_path))
    except RuntimeError as error:
        raise _does_not_load(bridge_path, error) from error
    for entry in COMPILER_ENTRIES:
        core.add_compiler_entry(*entry)
    return core


def samples_through_pipe() -> bool:
    """For testing the way round a sandbox that forbids `process_vm_readv`."""
    return os.environ.get("TORCHBLAME_SAMPLER") == "pipe"


def _import(path: Path) -> ModuleType:
    loader = ExtensionFileLoader(_MODULE_NAME, str(path))
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path, loader=loader)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise _does_not_load(path, error) from error


def _does_not_load(path: Path, error: Exception) -> NativeUnavailable:
    return NativeUnavailable(
        f"the native observer does not load ({error}). Delete {path} and run `torchblame doctor`."
    )


def _reads_frames_rightly(core: ModuleType) -> bool:
    (functions, lines), stack = (
        core.read_own_frames(),
        list(traceback.walk_stack(sys._getframe())),
    )
    seen = list(zip(functions, array("i", lines), strict=True))
    expected = [(frame.f_code.co_qualname, line) for frame, line in stack]
    # This frame has moved on between the two readings.
    return len(seen) == len(expected) and seen[0][0] == expected[0][0] and seen[1:] == expected[1:]
