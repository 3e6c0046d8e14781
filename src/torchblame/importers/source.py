"""The bytes of a trace file as UTF-8, whatever its compression and byte-order mark."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from torchblame.errors import TorchblameError

BLOCK_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"

Progress = Callable[[int], None]  # called with each further number of bytes read from the disk


class Source:
    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path = path
        self.damaged = False  # the gzip stream ended early or failed its checksum
        self._progress = progress

    def blocks(self) -> Generator[bytes, None, None]:
        try:
            with open(self.path, "rb") as file:
                yield from _as_utf8(self._unpacked(file))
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


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's `>`
        decode = codecs.getincrementaldecoder("utf-16")("replace").decode
        yield decode(first).encode()
        yield from (decode(block).encode() for block in blocks)
    else:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
