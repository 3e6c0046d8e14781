"""Writes a report's file so that a failure leaves what was there before."""

import contextlib
import functools
import gzip
import operator
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from torchblame.errors import TorchblameError
from torchblame.report.file_kinds import Kind, kind_of

_DESCRIPTOR = re.compile(r"/dev/std(?:out|err)|/(?:dev|proc/self)/fd/\d+")


def is_stream(path: str | os.PathLike[str]) -> bool:
    """A pipe, a device or an open descriptor, which must be written to and not replaced."""
    if _DESCRIPTOR.fullmatch(os.path.abspath(path)):  # the shell may have led it to a file
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def cannot_write(path: str | os.PathLike[str], cause: object) -> TorchblameError:
    return TorchblameError("cannot-write", f"cannot write {path}: {cause}. Choose another path.")


def wrong_kind(path: str | os.PathLike[str], kind: Kind) -> TorchblameError:
    return TorchblameError(
        "output-exists",
        f"{path} exists and is not {kind.value}, so it is left alone. "
        "Choose another path, or remove it first.",
    )


@contextlib.contextmanager
def no_more_readable_than(modes: Iterable[int]) -> Iterator[None]:
    """For new files and folders. It sets the umask, so it is not for a user's own process."""
    umask = os.umask(0o077)
    try:
        shared = functools.reduce(operator.and_, modes, 0o666)
        shut_out = sum(7 << shift for shift in (0, 3) if not shared & 4 << shift)
        os.umask(umask | shut_out)
        yield
    finally:
        os.umask(umask)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. Missing folders are made."""
    try:
        if is_stream(path):
            with open(path, "ab") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".torchblame-{os.urandom(4).hex()}.part")
        earlier = target.stat() if target.exists() else None
        opener = functools.partial(os.open, mode=0o600 if earlier else 0o666)
        try:
            with open(draft, "xb", opener=opener) as file:
                yield file
            # `overwriting` has looked already, but not at a file that has appeared since.
            if target.exists() and kind_of(target) is not Kind.EMPTY:
                kind = kind_of(draft)
                if kind not in (kind_of(target), Kind.EMPTY, Kind.OTHER):
                    raise wrong_kind(path, kind)
            if earlier:
                _take_permissions(draft, earlier)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise cannot_write(path, error.strerror or error) from error


def _take_permissions(draft: Path, earlier: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in (earlier.st_uid, -1):  # only root may give a file away
            with contextlib.suppress(OSError):
                os.chown(draft, owner, earlier.st_gid)
    same_group = draft.stat().st_gid == earlier.st_gid
    with contextlib.suppress(OSError):  # some file systems have no modes
        draft.chmod(stat.S_IMODE(earlier.st_mode) & (0o777 if same_group else 0o707))


def write_chunks(chunks: Iterable[bytes], path: str | os.PathLike[str]) -> None:
    """Gzipped if the name ends in `.gz`."""
    with replacing(path) as file:
        if os.fspath(path).endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) as packed:
                packed.writelines(chunks)
        else:
            file.writelines(chunks)
