"""A line on the terminal that says how far a long read has come.

`shown` opens it. The code inside says which share of the work it is at, by `part`, `each` or
`counter`. These nest, so a loop needs to know nothing of the loops around it.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TextIO, TypeVar

T = TypeVar("T")

DELAY_S = 1.0
_REDRAW_S = 0.2
_CELLS = 20
_ERASE = "\r\x1b[K"


class _Line:
    def __init__(self, label: str, stream: TextIO) -> None:
        self.span = 0.0, 1.0  # the share of the whole that the running code stands for
        self.finished = threading.Event()
        self._label, self._stream = label, stream
        self._done = 0.0
        self._start = time.monotonic()

    def at(self, share: float) -> float:
        start, end = self.span
        return start + share * (end - start)

    def reach(self, done: float) -> None:
        self._done = max(self._done, done)

    def draw_until_finished(self) -> None:
        drawn = False
        with contextlib.suppress(OSError, ValueError):  # the terminal has gone
            while not self.finished.wait(_REDRAW_S if drawn else DELAY_S):
                if _in_foreground(self._stream):
                    drawn = True
                    self._write(_ERASE + self._text())
            if drawn:
                self._write(_ERASE)

    def _text(self) -> str:
        done, seconds = min(self._done, 0.99), time.monotonic() - self._start
        bar = ("=" * int(done * _CELLS)).ljust(_CELLS)
        text = f"torchblame: {self._label} [{bar}] {done:3.0%}  {seconds:.0f} s"
        # A line that wraps could not be erased.
        return text[: (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1]

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


_line: ContextVar[_Line | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def shown(label: str) -> Iterator[None]:
    """Only on a terminal, and only once the work has taken a while. It leaves nothing behind."""
    if _line.get() or not _is_terminal(sys.stderr):
        yield
        return
    line = _Line(label, sys.stderr)
    drawer = threading.Thread(target=line.draw_until_finished, name="progress", daemon=True)
    token = _line.set(line)
    drawer.start()
    try:
        yield
    finally:
        _line.reset(token)
        line.finished.set()
        drawer.join()


@contextlib.contextmanager
def part(start: float, end: float) -> Iterator[None]:
    """What runs inside is this share of the work around it."""
    if not (line := _line.get()):
        yield
        return
    outer, line.span = line.span, (line.at(start), line.at(end))
    try:
        yield
        line.reach(line.at(1))
    finally:
        line.span = outer


def each(items: Sequence[T], weigh: Callable[[T], float] = lambda item: 1) -> Iterator[T]:
    """A `part` for each item."""
    total, before = sum(map(weigh, items)) or 1, 0.0
    for item in items:
        with part(before / total, (before := before + weigh(item)) / total):
            yield item


def counter(total: int) -> Callable[[int], None]:
    """To be called with each amount of `total` that is done."""
    line, done = _line.get(), 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if line:
            line.reach(line.at(min(done / (total or 1), 1)))

    return advance


def _is_terminal(stream: TextIO | None) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
    return False


def _in_foreground(stream: TextIO) -> bool:
    """A job in the background must not draw over the shell's prompt."""
    try:
        return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    except (OSError, AttributeError):  # no job control
        return True
