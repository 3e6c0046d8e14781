"""The text of the files on the stacks, and whose code each is."""

import functools
import linecache
import os
import site
import sysconfig
import tokenize
from pathlib import PurePath

_OWN_FOLDER = PurePath(__file__).parents[2]
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_LARGEST_FILE_BYTES = 4 << 20


def source_text(file: str) -> str:
    try:
        if os.path.isfile(file) and os.path.getsize(file) <= _LARGEST_FILE_BYTES:
            with tokenize.open(file) as source:
                return source.read()
    except (OSError, SyntaxError, ValueError):
        return ""
    # Notebook cells and generated code exist only here.
    entry = linecache.cache.get(file, ())
    return "".join(entry[2]) if len(entry) == 4 else ""


def package_of(file: str) -> str:
    """Empty for the user's code."""
    if file.startswith("<frozen "):
        return "stdlib"
    path = PurePath(file)
    if path.is_relative_to(_OWN_FOLDER):
        return "torchblame"
    for index in range(len(path.parts) - 2, -1, -1):
        if path.parts[index] in _INSTALL_FOLDERS:
            return path.parts[index + 1].removesuffix(".py")
    for folder, package in _known_folders():
        if path.is_relative_to(folder):
            return package or path.relative_to(folder).parts[0].removesuffix(".py")
    return ""


@functools.cache
def _known_folders() -> list[tuple[str, str | None]]:
    import torch

    installed = [sysconfig.get_path("purelib"), site.getusersitepackages()]
    return [
        (os.path.dirname(torch.__file__), "torch"),  # also when it is built from source
        *((folder, None) for folder in installed),
        (sysconfig.get_path("stdlib"), "stdlib"),
    ]
