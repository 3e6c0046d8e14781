"""The text of the files on the stacks, as it was when Python loaded it, and whose code each is."""

import functools
import importlib.util
import linecache
import os
import site
import stat
import struct
import sys
import sysconfig
import warnings
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.shield import pass_on, suppress

_OWN_FOLDER = PurePath(__file__).parents[2]
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_LARGEST_FILE_BYTES = 4 << 20
_MOST_KEPT_BYTES = 32 << 20
_PYC_HEADER = struct.Struct("<4xIII")  # flags, and the source's time and size

# The user's files, which may be edited while the program runs. Empty if the text that runs is gone.
_kept: dict[str, bytes] = {}
_kept_bytes = 0


def keep_sources() -> Callable[[], None]:
    """Copy the user's files, those loaded so far and each as it is loaded. Returns the undoing."""
    _known_folders()  # now, since it imports
    if sys.argv and not hasattr(sys.modules["__main__"], "__file__"):
        _keep(sys.argv[0])  # Python is starting, and has yet to read the script
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            _keep(frame.f_code.co_filename, functools.partial(_compiles_to, frame.f_code))
        frame = frame.f_back
    for module in list(sys.modules.values()):
        with suppress(AttributeError, KeyError):
            names = object.__getattribute__(module, "__dict__")  # a lazy module must not wake
            if type(file := names["__file__"]) is str and file.endswith(".py"):
                _keep(file, functools.partial(_matches_its_cache, file, names))
    patches = Patches()
    patches.replace(SourceFileLoader, "path_stats", _keeping)
    return patches.undo


def source_text(file: str) -> str:
    """Empty if it is not known."""
    data = _kept.get(os.path.normpath(file))
    if data is not None or (data := _read(file)) is not None:
        try:
            return importlib.util.decode_source(data)
        except (SyntaxError, ValueError):
            return ""
    # Notebook cells and generated code exist only here.
    entry = linecache.cache.get(file, ())
    return "".join(entry[2]) if len(entry) == 4 else ""


def shown_name(file: str) -> str:
    """A notebook's cell is named as the notebook names it."""
    if (number := cell_number(file)) is None:
        return file
    # A cell magic runs its cell's text under the plain name.
    return f"%%In[{number}]" if f"In[{number}]" in linecache.cache else f"In[{number}]"


def cell_number(file: str) -> int | None:
    shells = sys.modules.get("IPython.core.interactiveshell")
    shell = getattr(getattr(shells, "InteractiveShell", None), "_instance", None)
    numbers: dict[str, int] = getattr(getattr(shell, "compile", None), "_filename_map", {})
    return numbers.get(file)


def widest_mode(file: str, group: int) -> int:
    """The permissions of a copy, owned by `group`, that shows the file to nobody new."""
    path = Path(os.path.realpath(file))
    # An installed package is no secret for lying in a private home.
    folders = [] if package_of(file) else path.parents
    others = members = True
    for place, bit in [(path, stat.S_IROTH), *((folder, stat.S_IXOTH) for folder in folders)]:
        try:
            status = place.stat()
        except (OSError, ValueError):  # a notebook's cell, or generated code
            return 0o777
        others &= bool(status.st_mode & bit)
        members &= bool(status.st_mode & (bit << 3 if status.st_gid == group else bit))
    return stat.S_IRWXU | stat.S_IRWXG * members | stat.S_IRWXO * others


@functools.lru_cache(8192)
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
    torch = importlib.util.find_spec("torch")  # which may be built from source
    installed = [sysconfig.get_path("purelib"), site.getusersitepackages()]
    return [
        *((folder, "torch") for folder in (torch and torch.submodule_search_locations) or ()),
        *((folder, None) for folder in installed),
        (sysconfig.get_path("stdlib"), "stdlib"),
    ]


def _keeping(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """The import system asks this of each source file, also when it has the bytecode."""

    @functools.wraps(original)
    def path_stats(loader: Any, path: str) -> Any:
        _kept.pop(os.path.normpath(path), None)  # it is being reloaded
        _keep(path)
        return original(loader, path)

    return path_stats


def _keep(file: str, is_what_runs: Callable[[bytes], bool] | None = None) -> None:
    global _kept_bytes
    # Thousands of libraries' files come by, and `package_of` is slower than this.
    if any(folder in file for folder in _INSTALL_FOLDERS):
        return
    with suppress(OSError):  # the working directory may be gone
        file = os.path.abspath(file)
    if file in _kept or package_of(file):
        return
    if _kept_bytes < _MOST_KEPT_BYTES and (data := _read(file)) is not None:
        _kept[file] = data if is_what_runs is None or is_what_runs(data) else b""
        _kept_bytes += len(data)


def _read(file: str) -> bytes | None:
    with suppress(OSError, ValueError):
        if os.path.isfile(file) and os.path.getsize(file) <= _LARGEST_FILE_BYTES:
            return Path(file).read_bytes()
    return None


def _compiles_to(code: CodeType, data: bytes) -> bool:
    """Line for line. Code that a tool has rewritten, or runs in pieces, cannot be checked."""
    if code.co_filename != getattr(sys.modules["__main__"], "__file__", None):
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            fresh = compile(data, code.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        pass_on(error)
        return False
    return list(fresh.co_lines()) == list(code.co_lines())


def _matches_its_cache(file: str, module: dict[str, Any], data: bytes) -> bool:
    """A `.pyc` notes the time and size of the source that was imported, where it is written."""
    cached = module.get("__cached__")
    if type(cached) is str and type(module.get("__loader__")) is SourceFileLoader:
        with suppress(OSError, struct.error), open(cached, "rb") as bytecode:
            by_hash, seconds, size = _PYC_HEADER.unpack(bytecode.read(_PYC_HEADER.size))
            if not (by_hash or sys.dont_write_bytecode) and os.access(Path(cached).parent, os.W_OK):
                return (seconds, size) == (int(os.stat(file).st_mtime) & 0xFFFFFFFF, len(data))
    return True
