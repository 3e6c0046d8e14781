"""The bytes of a trace file as UTF-8, whatever its compression and byte-order mark."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from torchblame.errors import TorchblameError

BLOCK_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"
_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE  # what PowerShell's `>` writes

Progress = Callable[[int], None]  # called with each further number of bytes read from the disk


class Excerpt(NamedTuple):
    """Some bytes of a plain file, with others to read before and after them."""

    prefix: bytes
    start: int
    size: int
    suffix: bytes


def is_plain(path: Path) -> bool:
    """Whether it is a regular file of uncompressed UTF-8."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(2) not in (GZIP_MAGIC, *_UTF16_MARKS)


class Source:
    def __init__(
        self, path: Path, progress: Progress | None = None, excerpt: Excerpt | None = None
    ) -> None:
        self.path = path
        self._excerpt = excerpt
        self.damaged = False  # the gzip stream ended early or failed its checksum
        self._progress = progress

    def blocks(self) -> Generator[bytes, None, None]:
        try:
            with open(self.path, "rb") as file:
                excerpt = self._excerpt
                yield from _as_utf8(_excerpted(file, excerpt) if excerpt else self._unpacked(file))
        except OSError as error:
            raise TorchblameError(
                "trace-unreadable",
                f"cannot read {self.path}: {error.strerror or error}. "
                "Check the path and its permissions.",
            ) from error

    def _unpacked(self, file: io.BufferedReader) -> Iterator[bytes]:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
        reported = 0
        try:
            # `read` would lose what it had gathered when the stream turns out to be cut short.
            while block := stream.read1(BLOCK_BYTES):
                if self._progress and file.seekable():
                    self._progress(file.tell() - reported)
                    reported = file.tell()
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.damaged = True


def _excerpted(file: io.BufferedReader, excerpt: Excerpt) -> Iterator[bytes]:
    if excerpt.prefix:
        yield excerpt.prefix
    file.seek(excerpt.start)
    for left in range(excerpt.size, 0, -BLOCK_BYTES):
        yield file.read(min(left, BLOCK_BYTES))
    yield excerpt.suffix


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    if first.startswith(_UTF16_MARKS):
        decode = codecs.getincrementaldecoder("utf-16")("replace").decode
        yield decode(first).encode()
        yield from (decode(block).encode() for block in blocks)
    else:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
