"""Builds the observer on first use: the core for this Python, the bridge for this torch."""

import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch

from torchblame.errors import say
from torchblame.record.observers.native import cache, compiler
from torchblame.record.observers.native.compiler import NativeUnavailable, Part


def built_libraries(parts: Sequence[Part] = ("core", "bridge")) -> list[Path]:
    """From the cache, after building them if need be."""
    keys = {part: _key(part) for part in parts}
    found = {part: _cached(key) for part, key in keys.items()}
    if missing := {part: key for part, key in keys.items() if not found[part]}:
        _build_all(missing)
        found |= {part: _cached(key) for part, key in missing.items()}
    if not all(found.values()):
        raise NativeUnavailable("the built library has left the cache. Run `torchblame doctor`.")
    return [path for path in found.values() if path]


def _key(part: Part) -> str:
    python_build = sys.version, sysconfig.get_config_var("SOABI")
    torch_build = torch.__version__, torch.version.git_version, torch._C._GLIBCXX_USE_CXX11_ABI
    return f"{part}-{compiler.fingerprint(part, python_build if part == 'core' else torch_build)}"


def _flags(part: Part) -> list[str]:
    if part == "core":
        return compiler.core_flags()
    return [
        *compiler.bridge_flags(Path(torch.__file__).parent, torch._C._GLIBCXX_USE_CXX11_ABI),
        # conda keeps torch's headers and libraries beside Python's. For a distribution's Python
        # this is /usr/include, which must stay behind the C++ library's own headers.
        *("-idirafter", str(Path(sys.base_prefix, "include")), f"-L{Path(sys.base_prefix, 'lib')}"),
    ]


def _cached(key: str) -> Path | None:
    found = (cache.find_library(folder, key) for folder in cache.cache_folders())
    return next(filter(None, found), None)


def _build_all(keys: dict[Part, str]) -> None:
    command, flags = compiler.find_compiler(), {part: _flags(part) for part in keys}
    folder = cache.writable_folder()
    if folder is None:
        raise NativeUnavailable(
            f"no cache folder is both writable and private (tried {cache.cache_folders()[0]}). "
            "Set TORCHBLAME_CACHE to a folder that only you can write."
        )
    import filelock

    # Ranks start together: one builds, and the others wait for it.
    try:
        with filelock.FileLock(folder / f"{[*keys.values()][-1]}.lock", mode=0o600):
            if not all(map(_cached, keys.values())):
                say(
                    f"building the native observer for torch {torch.__version__} (once, about 15 s)"
                )
            for part, key in keys.items():
                if not _cached(key):
                    compiler.compile_into(folder, key, part, command, flags[part])
    except OSError as error:
        raise NativeUnavailable(
            f"cannot build in {folder}: {error}. Set TORCHBLAME_CACHE to another folder."
        ) from error
