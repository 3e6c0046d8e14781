"""Decides, before any work is done, whether a path may be written."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from torchblame.errors import TorchblameError
from torchblame.report.file_kinds import Kind, kind_of
from torchblame.report.output import cannot_write, is_stream, wrong_kind
from torchblame.store.layout import META_FILE, WRITES_FILE, process_folders

_RANK_TRACE = re.compile(r".+_\d+\.\d+\.pt\.trace\.json")


def check_file(target: Path, kind: Kind, inputs: Iterable[Path]) -> None:
    """It may be new, empty, a stream, or an earlier output of this kind that isn't being read."""
    if is_stream(target):
        return
    if os.path.isdir(target):
        raise cannot_write(target, "it is a folder")
    _check_place(target)
    if not os.path.exists(target):
        return
    found = kind_of(target)
    _refuse_inputs([target], inputs, search_folders=found is Kind.TRACE)
    if found not in (kind, Kind.EMPTY):
        raise wrong_kind(target, kind)
    if not os.access(target, os.W_OK):
        raise cannot_write(target, "it is read-only")


def check_tables(folder: Path, columns: Mapping[str, Collection[str]], inputs: list[Path]) -> None:
    """`columns` are those of each Parquet file that will be written, by its stem."""
    import polars as pl

    _check_folder(folder)
    for stem, promised in columns.items():
        check_file(target := folder / f"{stem}.parquet", Kind.PARQUET, inputs)
        if os.path.isfile(target) and os.path.getsize(target):
            try:
                with open(target, "rb") as file:
                    found = set(pl.read_parquet_schema(file))
            except (OSError, pl.exceptions.PolarsError):
                found = set()
            # An earlier release's table may lack a column or two.
            if not (found <= set(promised) and len(found) > 0.75 * len(promised)):
                raise wrong_kind(target, Kind.PARQUET)


def check_trace_folder(folder: Path, inputs: list[Path]) -> None:
    """For TensorBoard. The files' names come from the data; `replacing` guards others' files."""
    _check_folder(folder)
    named = (path for path in folder.glob("*") if _RANK_TRACE.fullmatch(path.name))
    ours = [path for path in named if path.is_file() and kind_of(path) is Kind.TRACE]
    _refuse_inputs(ours, inputs, search_folders=bool(ours))


def _check_folder(folder: Path) -> None:
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise cannot_write(folder, "it is a file, and this format needs a folder")
    _check_place(folder / "any")


def _check_place(target: Path) -> None:
    folders = Path(os.path.realpath(target)).parents
    for folder in folders:
        if all(os.path.isfile(folder / name) for name in (META_FILE, WRITES_FILE)):
            raise TorchblameError(
                "output-is-input",
                f"{folder} holds a recording's own files. Choose another path to write.",
            )
    nearest = next(folder for folder in folders if os.path.exists(folder))
    if not os.path.isdir(nearest):
        raise cannot_write(target, f"{nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise cannot_write(target, f"{nearest} is read-only")


def _refuse_inputs(targets: list[Path], inputs: Iterable[Path], search_folders: bool) -> None:
    by_identity = {_identity(target): target for target in targets}
    for path in _files_read(inputs, search_folders):
        if target := by_identity.get(_identity(path)):
            raise TorchblameError(
                "output-is-input", f"{target} is the file being read. Choose another path to write."
            )


def _files_read(inputs: Iterable[Path], search_folders: bool) -> Iterator[Path]:
    """A folder's traces are read only if it holds no recording."""
    for path in inputs:
        if os.path.isfile(path):
            yield path
        elif search_folders and os.path.isdir(path) and not _holds_recording(path):
            yield from filter(os.path.isfile, path.rglob("*"))


def _holds_recording(folder: Path) -> bool:
    return bool(process_folders(folder) or next(folder.rglob(META_FILE), None))


def _identity(path: Path) -> tuple[int, int]:
    """The same through any link."""
    status = path.stat()
    return status.st_dev, status.st_ino
