"""Compiles one of the observer's two libraries. It needs no torch, so a wheel's build uses it."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Literal

from torchblame.errors import TorchblameError
from torchblame.record.observers.native import cache

Part = Literal["core", "bridge"]  # its folder in `csrc`, and its one translation unit

_SOURCES = Path(__file__).parent / "csrc"
_PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))
_BUILD_TIMEOUT_S = 600
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-pthread", "-Wall", "-Wextra")
_CPP20_PROBE = "#include <span>\nstruct S { bool operator==(const S&) const = default; };\n"


class NativeUnavailable(TorchblameError):
    """`details` is the compiler's output, for `torchblame doctor`."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__("native-unavailable", message)
        self.details = details


def fingerprint(part: Part, *built_for: object) -> str:
    """Of all that goes into a library. It is in the file's name, so a stale one is never found."""
    digest = hashlib.sha256(repr((built_for, platform.machine(), _extra_flags())).encode())
    for path in (*sorted((_SOURCES / part).iterdir()), _SOURCES / "boundary.h", Path(__file__)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def check_platform() -> None:
    if sys.platform != "linux":
        raise NativeUnavailable("the native observer runs on Linux only.")
    free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    if (
        sys.implementation.name != "cpython"
        or sys.version_info[:2] not in _PYTHONS
        or free_threaded
    ):
        raise NativeUnavailable(
            f"the native observer does not know this Python ({platform.python_version()}). "
            "Use CPython 3.11 to 3.14, with the GIL."
        )


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("TORCHBLAME_CXXFLAGS", ""))


def find_compiler() -> list[str]:
    chosen = os.environ.get("CXX")
    for candidate in [shlex.split(chosen)] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if candidate and shutil.which(candidate[0]):
            return candidate
    problem = (
        f"CXX names {chosen}, which is not a program" if chosen else "there is no C++ compiler"
    )
    raise NativeUnavailable(
        f"{problem}. Install g++ 10 or later, or run `torchblame doctor` where there is one and "
        "copy its TORCHBLAME_CACHE."
    )


def core_flags() -> list[str]:
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise NativeUnavailable(
            f"Python's headers are not in {headers}. Install them (python3-dev on Debian)."
        )
    return ["-isystem", str(headers), "-ldl"]


def bridge_flags(torch_folder: Path, cxx11_abi: bool) -> list[str]:
    return [
        f"-D_GLIBCXX_USE_CXX11_ABI={int(cxx11_abi)}",
        *("-isystem", str(torch_folder / "include"), f"-L{torch_folder / 'lib'}"),
        *("-lc10", "-ltorch_cpu"),
    ]


def compile_into(folder: Path, key: str, part: Part, compiler: list[str], flags: list[str]) -> None:
    """Leaves it where `cache.find_library(folder, key)` looks."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch, "library.so")
        command = [*compiler, *_FLAGS, "-shared", "-fvisibility=hidden", *_extra_flags()]
        command += [str(_SOURCES / part / f"{part}.cpp"), *flags, "-o", str(output)]
        done = _run(command)
        if done.returncode or not output.exists():
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            cause = errors[0].rpartition("error:")[2].strip() if errors else "no library came out"
            probe = _run([*compiler, *_FLAGS, "-fsyntax-only", "-x", "c++", "-"], _CPP20_PROBE)
            need = "It needs C++20 (g++ 10 or clang 14). " if probe.returncode else ""
            raise NativeUnavailable(
                f"{compiler[0]} could not build the native observer ({cause}). {need}"
                "`torchblame doctor` shows the compiler's output.",
                details=f"{shlex.join(command)}\n{done.stderr}",
            )
        output.chmod(0o755)
        os.replace(output, folder / cache.library_name(key, output.read_bytes()))


def _run(command: list[str], source: str = "") -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command,
            input=source,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_BUILD_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise NativeUnavailable(f"{command[0]} did not finish. Set CXX to another.") from None
