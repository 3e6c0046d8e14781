"""The pieces that every section of the terminal report is made of."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from torchblame.analysis.model.wording import settled, with_package
from torchblame.errors import printable

# Each kind of time has a shade as well as a colour, so that bars read without colour too.
FORWARD, BACKWARD, PYTHON = ("█", "cyan"), ("▓", "magenta"), ("░", "yellow")
PLAIN = "█", "blue"
UNKNOWN = "-"
ALL_ROWS = 2**31 - 1  # as a limit


class Column(NamedTuple):
    title: str = ""
    left: bool = False  # text, which gives way when the table is too wide; figures never do
    keep_end: bool = False  # shorten from the start, as for a path


def plain(text: object, style: str = "") -> Text:
    """Users' text as it is: no markup is read, and control characters are escaped."""
    return Text(printable(str(text)), style=style)


def heading(title: str, detail: str = "") -> Text:
    return Text.assemble(plain(title, "bold"), plain(f"  {detail}" if detail else "", "dim"))


def figure(value: float | None) -> str:
    """Three significant digits, in five columns up to 99,999."""
    if value is None:
        return UNKNOWN
    value = settled(value)
    for limit, decimals in ((99.95, 0), (9.995, 1), (0.0995, 2), (0.0005, 3)):
        if abs(value) >= limit:
            return f"{value:.{decimals}f}"
    return "0"


def count(value: float | None) -> str:
    return f"{value:.0f}" if value is not None and value == round(value) else figure(value)


def ms(value: float | None) -> str:
    """A duration in milliseconds, with a unit that suits it."""
    if value is None:
        return UNKNOWN
    if abs(value) >= 120_000:
        return f"{figure(value / 60_000)} min"
    return f"{figure(value / 1000)} s" if abs(value) >= 999.5 else f"{figure(value)} ms"


def size(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(value) >= 1024**power:
            return f"{figure(value / 1024**power)} {unit}"
    return f"{value:.0f} B"


def share(part: float | None, whole: float | None) -> str:
    if part is None or not whole:
        return UNKNOWN
    return "<1%" if 0 < part / whole < 0.005 else f"{settled(part / whole):.0%}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def place(file: str | None, line: int | None) -> str:
    """`name.py:12`, with the folder where the name alone says nothing, and a library's package."""
    if file is None:
        return "(no line)"
    parts = file.replace("\\", "/").split("/")
    ending = "/".join(parts[-2:] if parts[-1].startswith("__") else parts[-1:])
    return f"{with_package(file, ending)}:{line}"


def bar(parts: Iterable[tuple[float | None, tuple[str, str]]], whole: float, width: int) -> Text:
    """Stacks (value, shade) parts; `whole` fills the width."""
    drawn, reached = Text(), 0.0
    for value, (glyph, colour) in parts:
        reached += max(value or 0, 0)
        end = min(round(reached / whole * width), width) if whole > 0 else 0
        drawn.append(glyph * (end - len(drawn)), colour)
    return drawn


def shorten(text: Text, width: int, keep_end: bool = False) -> Text:
    if text.cell_len <= width:
        return text
    if not keep_end:
        text = text.copy()
        text.truncate(max(width, 1), overflow="ellipsis")
        return text
    indent = min(len(text) - len(text.plain.lstrip()), width // 3)
    start = max(len(text) - width, 0)
    while start < len(text) and cell_len(text.plain[start:]) > width - indent - 1:
        start += 1
    return Text.assemble(" " * indent, "…", text[start:])


def grid(
    columns: Sequence[Column], rows: Iterable[Sequence[str | Text]], width: int, gap: int = 2
) -> list[Text]:
    """An indented table of at most `width` columns, with a header if any column has a title."""
    table = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    if any(column.title for column in columns):
        table.insert(0, [plain(column.title, "dim") for column in columns])
    widths = [max((row[i].cell_len for row in table), default=0) for i in range(len(columns))]
    flexible = [i for i, column in enumerate(columns) if column.left]
    excess = sum(widths) + gap * len(columns) - width
    while excess > 0 and flexible and widths[widest := max(flexible, key=widths.__getitem__)] > 1:
        widths[widest] -= 1
        excess -= 1
    lines = []
    for row in table:
        line = Text()
        for cell, column, room in zip(row, columns, widths, strict=True):
            cell = shorten(cell, room, column.keep_end)
            padding = " " * (room - cell.cell_len)
            line.append(" " * gap)
            line.append_text(Text.assemble(*((cell, padding) if column.left else (padding, cell))))
        line.rstrip()
        lines.append(shorten(line, width))
    return lines
