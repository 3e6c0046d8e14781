"""Figures and places as they appear inside a sentence."""

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath

from torchblame.store.libraries import LIBRARIES

# In a trace, the path may begin with the package.
_KNOWN = "|".join(sorted(LIBRARIES))
_INSTALLED = re.compile(rf"(?:.*(?:site|dist)-packages[/\\]|(?=(?:{_KNOWN})[/\\]))([^/\\]+)[/\\]")


def settled(value: float) -> float:
    """Without the last digits, which the order of adding decides, and with them a rounding tie."""
    return round(value, 9)


def number(value: float) -> str:
    value = settled(value)
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def duration(ms: float) -> str:
    if 0 < abs(ms) < 0.1:
        return f"{number(ms * 1000)} µs"
    return f"{number(ms / 1000)} s" if abs(ms) >= 999.5 else f"{number(ms)} ms"


def amount(size: float) -> str:
    power = min(max(int(abs(size)).bit_length() - 1, 0) // 10, 3)
    return f"{number(size / 1024**power)} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def package_of(file: str | None) -> str | None:
    """The installed package that a file is part of."""
    return found[1] if (found := _INSTALLED.match(file or "")) else None


def with_package(file: str, ending: str) -> str:
    """`transformers/…/modeling_gpt2.py`, for the `ending` of a library's path."""
    if not (found := _INSTALLED.match(file)):
        return ending
    within = file[found.end() :].replace("\\", "/")
    return f"{found[1]}/{within}" if len(ending) >= len(within) else f"{found[1]}/…/{ending}"


def place(file: str, line: int | None) -> str:
    return f"{with_package(file, PureWindowsPath(file).name)}:{line}"


def short_place(file: str, line: int | None) -> str:
    """As an option takes it. A Windows path splits at both kinds of slash."""
    return f"{PureWindowsPath(file).name}:{line}"


def listed(items: Sequence[object], most: int = 4) -> str:
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
