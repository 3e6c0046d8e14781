"""The pieces of a Markdown document. Whatever the user's text holds, it stays text."""

import re
from collections.abc import Iterable, Sequence

import polars as pl

from torchblame.errors import printable

Block = list[str]

_MARKUP = re.compile(r"[\\`*_\[\]<>~$&!]|^[#+=-]|(?<=\d)[.)](?= |$)|:(?=//)|(?<=www)\.")
# On a pull request these would notify a person or link an issue, even when escaped.
_REFERENCE = re.compile(r"(?<=[@#])(?=\w)")
_CODE_SPAN = re.compile(r"`([^`]+)`")
_LONGEST_CODE = 100


def plain(text: object) -> str:
    return _REFERENCE.sub("&#8203;", _MARKUP.sub(r"\\\g<0>", printable(str(text)).lstrip()))


def sentence(text: str) -> str:
    """One of ours, which may quote the user's text, and has code between backticks."""
    pieces = _CODE_SPAN.split(text)
    return "".join(
        code(piece, None) if index % 2 else " " * piece.startswith(" ") + plain(piece)
        for index, piece in enumerate(pieces)
    ).lstrip()


def code(text: object, longest: int | None = _LONGEST_CODE) -> str:
    if not (shown := printable(str(text or "")).strip()):
        return ""
    if longest and len(shown) > longest:
        shown = shown[: longest - 1] + "…"
    ticks = max(map(len, re.findall("`+", shown)), default=0)
    fence, padding = "`" * (ticks + 1), " " * bool(ticks)
    return f"{fence}{padding}{shown}{padding}{fence}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Block:
    """Cells are Markdown already. A header that ends in a colon heads figures."""
    # A bar ends a cell even inside code.
    body = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    if not body:
        return []
    rule = ["---:" if name.endswith(":") else "---" for name in header]
    lines = [[name.removesuffix(":") for name in header], rule, *body]
    return [f"### {title}", "", *(f"| {' | '.join(line)} |" for line in lines)]


def warnings(rows: pl.DataFrame) -> Block:
    items = [f"- {code(id)} {sentence(message)}" for id, message in rows.iter_rows()]
    return ["### Warnings", "", *items] if items else []


def document(blocks: Iterable[Block]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
