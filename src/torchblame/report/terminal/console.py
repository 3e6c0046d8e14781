"""Writes sections to a terminal, a pipe or a string."""

import io
import os
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text

Section = Sequence[RenderableType]

WIDTH = 80
_WIDEST, _NARROWEST = 120, 40
_GLYPHS = "█▓▒░…·×─│└├›–−µ"
_ASCII = str.maketrans(_GLYPHS, "#=+.~|x-|`|>--u")


def width_of(stream: TextIO) -> int:
    """That of the terminal, within reason. A pipe or a log gets 80, unless `COLUMNS` is set."""
    columns = os.environ.get("COLUMNS", "")
    if columns.isdecimal() and int(columns):
        return max(int(columns), _NARROWEST)
    try:
        return max(min(os.get_terminal_size(stream.fileno()).columns or WIDTH, _WIDEST), _NARROWEST)
    except (OSError, ValueError, AttributeError):
        return WIDTH


def render(sections: Iterable[Section], width: int = WIDTH, colour: bool = False) -> str:
    """Sections with a blank line between them."""
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=width,
        height=25,
        force_terminal=colour,
        force_jupyter=False,
        color_system="standard" if colour else None,
        legacy_windows=False,
        markup=False,
        emoji=False,
        highlight=False,
    )
    for index, section in enumerate(filter(None, sections)):
        if index:
            console.line()
        for part in section:
            if isinstance(part, Text) and not colour and part.cell_len <= width:
                buffer.write(f"{part.plain}\n")  # rich takes seconds over a long table
            else:
                console.print(part)
    return "".join(f"{line.rstrip(' ')}\n" for line in buffer.getvalue().splitlines())


def show(sections: Iterable[Section], stream: TextIO) -> None:
    environment = os.environ.get
    colour = (stream.isatty() and environment("TERM") != "dumb") or bool(environment("FORCE_COLOR"))
    text = render(sections, width_of(stream), colour and not environment("NO_COLOR"))
    encoding = stream.encoding or "ascii"
    try:
        _GLYPHS.encode(encoding)
    except UnicodeEncodeError:
        text = text.translate(_ASCII)
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()
