"""Knows the files that torchblame writes by their content, whatever they are called."""

import enum
import gzip
import os
import re
import zlib

_HEAD_BYTES = 1 << 18  # a page's title is a command line, which may be long


class Kind(enum.Enum):
    """Each value is how a message names the kind."""

    PAGE = "a page of torchblame's"
    TRACE = "a trace that torchblame exported"
    SPEEDSCOPE = "a speedscope file of torchblame's"
    FOLDED = "a file of folded stacks"
    PARQUET = "a table that torchblame exported"
    PATCH = "a patch of torchblame's"
    EMPTY = "empty"
    OTHER = "something else"


_BEGINNINGS = {
    Kind.PAGE: re.compile(
        rb"<!doctype html>\n<html.{,1000}<title>[^<]* \xc2\xb7 torchblame</title>", re.DOTALL
    ),
    Kind.TRACE: re.compile(rb'\{"torchblame":\{"format":'),
    Kind.SPEEDSCOPE: re.compile(rb'\{"\$schema":"[^"]*speedscope[^"]*","exporter":"torchblame '),
    Kind.PATCH: re.compile(rb"Made by torchblame try"),
    Kind.PARQUET: re.compile(rb"PAR1"),
}
_FOLDED_LINE = re.compile(rb"\S.* \d+")
# A list of names and numbers has that shape too, but none of our frames.
_FOLDED_FRAME = re.compile(rb":\d+\)[; ]|(?:^|;)(?:aten::|nn\.Module: )", re.MULTILINE)


def kind_of(path: str | os.PathLike[str]) -> Kind:
    """Of a regular file, plain or gzipped. Any Parquet file counts as `PARQUET`."""
    try:
        with open(path, "rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            head = (gzip.GzipFile(fileobj=file) if packed else file).read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return Kind.OTHER
    if not head:
        return Kind.EMPTY
    for kind, beginning in _BEGINNINGS.items():
        if beginning.match(head):
            return kind
    lines = head.split(b"\n")[:-1]
    folded = lines and all(map(_FOLDED_LINE.fullmatch, lines)) and _FOLDED_FRAME.search(head)
    return Kind.FOLDED if folded else Kind.OTHER
