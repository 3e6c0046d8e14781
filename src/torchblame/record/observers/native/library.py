"""Loads the observer's two libraries, each only if it passes its self-check.

A wheel's own come first. What it lacks, or what fails its check, is built on this machine.
"""

import ctypes
import functools
import importlib.util
import os
import sys
import traceback
from array import array
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType

import torch

from torchblame.record.observers.native import prebuilt
from torchblame.record.observers.native.build import built_libraries
from torchblame.record.observers.native.compiler import NativeUnavailable, Part, check_platform
from torchblame.record.protocols import COMPILER_ENTRIES

_MODULE_NAME = "_torchblame_native"


@functools.cache
def load_core() -> ModuleType:
    """Connected to the bridge. Its functions have their types in the module `core`."""
    libraries = choose_libraries()
    core = _checked_core(libraries["core"])
    try:
        core.connect(os.fsencode(libraries["bridge"]))
    except RuntimeError as error:
        raise _Refused(libraries["bridge"], f"does not load ({error})") from error
    for entry in COMPILER_ENTRIES:
        core.add_compiler_entry(*entry)
    return core


def choose_libraries() -> dict[Part, Path]:
    check_platform()
    checks: dict[Part, Callable[[Path], object]] = {"core": _checked_core, "bridge": _check_bridge}
    chosen: dict[Part, Path] = {}
    why_built: list[str] = []
    for part, path in _carried(why_built).items():
        try:
            checks[part](path)
            chosen[part] = path
        except _Refused as refused:
            why_built.append(f"the wheel's {part} {refused.fault}")
    missing = [part for part in checks if part not in chosen]
    try:
        for part, path in zip(missing, built_libraries(missing), strict=True):
            checks[part](path)
            chosen[part] = path
    except NativeUnavailable as problem:
        message = ", and ".join([*why_built, problem.message])
        raise NativeUnavailable(message, problem.details) from problem
    return chosen


def samples_through_pipe() -> bool:
    """For testing the way round a sandbox that forbids `process_vm_readv`."""
    return os.environ.get("TORCHBLAME_SAMPLER") == "pipe"


def _carried(why_built: list[str]) -> dict[Part, Path]:
    if not (minors := prebuilt.torch_minors()):
        return {}
    key = prebuilt.bridge_key(str(torch.__version__), torch._C._GLIBCXX_USE_CXX11_ABI)
    found: dict[Part, Path | None] = {
        "core": prebuilt.find(prebuilt.core_key()),
        "bridge": prebuilt.find(key),
    }
    if not found["bridge"]:
        why_built.append(
            f"the wheel has no bridge for torch {torch.__version__} "
            f"(it was built for the releases of {', '.join(minors)})"
        )
    return {part: path for part, path in found.items() if path}


class _Refused(NativeUnavailable):
    def __init__(self, path: Path, fault: str, remedy: str = "") -> None:
        remedy = remedy or f"Delete {path} and run `torchblame doctor`."
        super().__init__(f"the native observer {fault}. {remedy}")
        self.fault = fault


@functools.cache
def _checked_core(path: Path) -> ModuleType:
    loader = ExtensionFileLoader(_MODULE_NAME, str(path))
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path, loader=loader)
    assert spec is not None
    try:
        core = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise _Refused(path, f"does not load ({error})") from error
    if not _reads_frames_rightly(core):
        raise _Refused(
            path,
            "misreads this Python's frames",
            "Install the headers that match the interpreter, then run `torchblame doctor`.",
        )
    return core


@functools.cache
def _check_bridge(path: Path) -> None:
    try:
        self_check = ctypes.CDLL(str(path)).torchblame_self_check
    except (OSError, AttributeError) as error:
        raise _Refused(path, f"does not load ({error})") from error
    self_check.restype = ctypes.c_char_p
    if misread := self_check():
        raise _Refused(
            path,
            f"misreads this torch's {misread.decode()}",
            "Install torch again, so that its headers match its libraries.",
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
