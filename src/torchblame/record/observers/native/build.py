"""Compiles the observer against this Python and this torch."""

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

import torch

from torchblame.errors import TorchblameError, say
from torchblame.record.observers.native import cache

_SOURCES = Path(__file__).parent / "csrc"
_PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))
_BUILD_TIMEOUT_S = 600


class NativeUnavailable(TorchblameError):
    """`details` is the compiler's output, for `torchblame doctor`."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__("native-unavailable", message)
        self.details = details


def built_library() -> Path:
    """From the cache, after building it if need be."""
    _check_platform()
    key = _cache_key()
    for folder in cache.cache_folders():
        if found := cache.find_library(folder, key):
            return found
    command = _compile_command()
    writable = cache.writable_folder()
    if writable is None:
        raise NativeUnavailable(
            f"no cache folder is both writable and private (tried {cache.cache_folders()[0]}). "
            "Set TORCHBLAME_CACHE to a folder that only you can write."
        )
    import filelock

    # Ranks start together: one builds, and the others wait for it.
    try:
        with filelock.FileLock(writable / f"observer-{key}.lock", mode=0o600):
            return cache.find_library(writable, key) or _build(command, writable, key)
    except OSError as error:
        raise NativeUnavailable(
            f"cannot build in {writable}: {error}. Set TORCHBLAME_CACHE to another folder."
        ) from error


def _check_platform() -> None:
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


def _cache_key() -> str:
    digest = hashlib.sha256()
    for path in [*sorted(_SOURCES.iterdir()), Path(__file__)]:
        digest.update(path.read_bytes())
    torch_build = (torch.__version__, torch.version.git_version, torch._C._GLIBCXX_USE_CXX11_ABI)
    python_build = (sys.version, sysconfig.get_config_var("SOABI"), platform.machine())
    digest.update(repr((torch_build, python_build, _extra_flags())).encode())
    return digest.hexdigest()[:20]


def _compiler() -> list[str]:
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


def _compile_command() -> list[str]:
    compiler = _compiler()
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise NativeUnavailable(
            f"Python's headers are not in {python_headers}. Install them (python3-dev on Debian)."
        )
    torch_folder = Path(torch.__file__).parent
    # conda keeps torch's headers and libraries beside Python's.
    headers = [torch_folder / "include", python_headers, Path(sys.base_prefix, "include")]
    libraries = [torch_folder / "lib", Path(sys.base_prefix, "lib")]
    return [
        *compiler,
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
        *("-Wall", "-Wextra", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"),
        *_extra_flags(),
        *(word for folder in headers for word in ("-isystem", str(folder))),
        str(_SOURCES / "module.cpp"),
        *(f"-L{folder}" for folder in libraries),
        *("-lc10", "-ltorch_cpu"),
    ]


def _build(command: list[str], folder: Path, key: str) -> Path:
    say(f"building the native observer for torch {torch.__version__} (once, about 15 s)")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch, "observer.so")
        command = [*command, "-o", str(output)]
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_BUILD_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise NativeUnavailable(f"{command[0]} did not finish. Set CXX to another.") from None
        if done.returncode or not output.exists():
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            cause = errors[0].rpartition("error:")[2].strip() if errors else "no library came out"
            raise NativeUnavailable(
                f"{command[0]} could not build the native observer ({cause}). It needs C++20 "
                "(g++ 10 or clang 14); `torchblame doctor` shows the compiler's output.",
                details=f"{shlex.join(command)}\n{done.stderr}",
            )
        output.chmod(0o755)
        library = folder / cache.library_name(key, output.read_bytes())
        os.replace(output, library)
        return library
