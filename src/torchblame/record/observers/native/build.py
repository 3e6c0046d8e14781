"""Compiles the observer's two libraries: the core for this Python, the bridge for this torch."""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from torchblame.errors import TorchblameError, say
from torchblame.record.observers.native import cache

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


class _Library(NamedTuple):
    name: str  # of its folder in `csrc`, and of its one translation unit
    built_for: tuple[object, ...]
    flags: Callable[[], list[str]]

    @property
    def key(self) -> str:
        digest = hashlib.sha256(repr((self.built_for, platform.machine(), _extra_flags())).encode())
        sources = [*sorted((_SOURCES / self.name).iterdir()), _SOURCES / "boundary.h"]
        for path in (*sources, Path(__file__)):
            digest.update(path.read_bytes())
        return f"{self.name}-{digest.hexdigest()[:20]}"


@functools.cache
def built_libraries() -> tuple[Path, Path]:
    """The core and the bridge, from the cache, after building them if need be."""
    _check_platform()
    python_build = sys.version, sysconfig.get_config_var("SOABI")
    torch_build = torch.__version__, torch.version.git_version, torch._C._GLIBCXX_USE_CXX11_ABI
    wanted = (
        _Library("core", python_build, _core_flags),
        _Library("bridge", torch_build, _bridge_flags),
    )
    core, bridge = found = [_cached(library) for library in wanted]
    if not all(found):
        _build_all([library for library, path in zip(wanted, found, strict=True) if not path])
        core, bridge = map(_cached, wanted)
    if not core or not bridge:
        raise NativeUnavailable("the built library has left the cache. Run `torchblame doctor`.")
    return core, bridge


def _cached(library: _Library) -> Path | None:
    found = (cache.find_library(folder, library.key) for folder in cache.cache_folders())
    return next(filter(None, found), None)


def _build_all(libraries: list[_Library]) -> None:
    compiler, flags = _compiler(), [library.flags() for library in libraries]
    folder = cache.writable_folder()
    if folder is None:
        raise NativeUnavailable(
            f"no cache folder is both writable and private (tried {cache.cache_folders()[0]}). "
            "Set TORCHBLAME_CACHE to a folder that only you can write."
        )
    import filelock

    # Ranks start together: one builds, and the others wait for it.
    try:
        with filelock.FileLock(folder / f"{libraries[-1].key}.lock", mode=0o600):
            if not all(map(_cached, libraries)):
                say(
                    f"building the native observer for torch {torch.__version__} (once, about 15 s)"
                )
            for library, own_flags in zip(libraries, flags, strict=True):
                if not _cached(library):
                    _build(library, compiler, own_flags, folder)
    except OSError as error:
        raise NativeUnavailable(
            f"cannot build in {folder}: {error}. Set TORCHBLAME_CACHE to another folder."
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


def _core_flags() -> list[str]:
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise NativeUnavailable(
            f"Python's headers are not in {headers}. Install them (python3-dev on Debian)."
        )
    return ["-isystem", str(headers), "-ldl"]


def _bridge_flags() -> list[str]:
    folder = Path(torch.__file__).parent
    return [
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        *("-isystem", str(folder / "include"), f"-L{folder / 'lib'}"),
        # conda keeps torch's headers and libraries beside Python's. For a distribution's Python
        # this is /usr/include, which must stay behind the C++ library's own headers.
        *("-idirafter", str(Path(sys.base_prefix, "include")), f"-L{Path(sys.base_prefix, 'lib')}"),
        *("-lc10", "-ltorch_cpu"),
    ]


def _build(library: _Library, compiler: list[str], flags: list[str], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch, "library.so")
        source = _SOURCES / library.name / f"{library.name}.cpp"
        command = [*compiler, *_FLAGS, "-shared", "-fvisibility=hidden", *_extra_flags()]
        command += [str(source), *flags, "-o", str(output)]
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
        os.replace(output, folder / cache.library_name(library.key, output.read_bytes()))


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
