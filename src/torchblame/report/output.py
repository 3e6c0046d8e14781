"""Writes a report's file so that a failure leaves what was there before."""

import contextlib
import gzip
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from torchblame.errors import TorchblameError


def refuse_to_replace(inputs: Iterable[Path], output: Path) -> None:
    if os.path.isfile(output) and any(os.path.isfile(i) and output.samefile(i) for i in inputs):
        raise TorchblameError(
            "output-is-input", f"{output} is the file being read. Choose another path to write."
        )


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. Missing folders are made."""
    try:
        # A pipe or a device, such as /dev/stdout, must be written to and not replaced.
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as file:
                yield file
            return
        target = Path(path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".torchblame-{os.urandom(4).hex()}.part")
        try:
            with open(draft, "wb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TorchblameError(
            "cannot-write", f"cannot write {path}: {error.strerror or error}. Choose another path."
        ) from error


def write_chunks(chunks: Iterable[bytes], path: str | os.PathLike[str]) -> None:
    """Gzipped if the name ends in `.gz`."""
    with replacing(path) as file:
        if os.fspath(path).endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) as packed:
                packed.writelines(chunks)
        else:
            file.writelines(chunks)
