"""Figures and places as they appear inside a sentence."""

from collections.abc import Sequence
from pathlib import PureWindowsPath


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def duration(ms: float) -> str:
    if 0 < abs(ms) < 0.1:
        return f"{number(ms * 1000)} µs"
    return f"{number(ms / 1000)} s" if abs(ms) >= 999.5 else f"{number(ms)} ms"


def amount(size: float) -> str:
    power = min(max(int(abs(size)).bit_length() - 1, 0) // 10, 3)
    return f"{number(size / 1024**power)} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def place(file: str, line: int | None) -> str:
    # A Windows path splits at both kinds of slash.
    return f"{PureWindowsPath(file).name}:{line}"


def listed(items: Sequence[object], most: int = 4) -> str:
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
