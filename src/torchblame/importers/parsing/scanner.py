"""Streams the events of a Chrome trace, whole or broken, in bounded memory.

The list is cut where one event seems to end and the next to begin, and each piece is decoded in
one call. A piece that decodes proves its cut right. One that doesn't is read event by event.
"""

import contextlib
import re
from collections.abc import Generator
from pathlib import Path

import msgspec
import numpy as np

from torchblame.errors import TorchblameError
from torchblame.importers.parsing.events import (
    UNDECODABLE,
    Event,
    Header,
    decode_event,
    decode_events,
)
from torchblame.importers.parsing.repair import EVENT_KEY, lenient_event, read_header, salvage_event
from torchblame.importers.parsing.source import Excerpt, Progress, Source

MAX_EVENT_BYTES = 16 << 20
MAX_HEADER_BYTES = 64 << 20
MAX_NESTING = 200
PIECE_BYTES = 128 << 10  # fits the cache, and one bad event slows few others
_FIRST_EVENT_BYTES = 1 << 20

_LIST_KEY = re.compile(rb'"traceEvents"\s*+:\s*+(?=\[)')
# What a trace picks up when it is pasted or annotated: a code fence, lines of comment.
_PREAMBLE = re.compile(rb"(?:\s*+(?:(?:```|//|#)[^\r\n]*+|/\*.*?\*/))*+\s*+", re.DOTALL)
_SEPARATORS = re.compile(rb"[\s,]*+")
_BETWEEN_EVENTS = re.compile(rb"\}(?=\s*+,?\s*+\{\s*+" + EVENT_KEY + rb")")
_LAST_EVENT = re.compile(rb'\}(?=[\s,]*+(?:\]\s*+(?:,\s*+"|\}\s*+\Z|\Z)|\Z))')
_PHASE_KEY = re.compile(rb'"ph"\s*+:')
_STRING = rb'"(?:[^"\\]++|\\[\s\S]?)*+(?:"|\Z)'


def _object_pattern(depth: int) -> bytes:
    inner = b"|" + _object_pattern(depth - 1) if depth else b""
    return rb'\{(?:[^{}"]++|' + _STRING + inner + rb")*+\}"


_OBJECT = re.compile(_object_pattern(8) + rb"(?=\s*+[],])")


class Scanner:
    def __init__(
        self, path: Path, progress: Progress | None = None, excerpt: Excerpt | None = None
    ) -> None:
        self.path = path
        self.header = Header()  # from the keys before the list, and in the end from all
        self.opening = b""  # the text up to the first event
        self.complete = False
        self.repaired = 0
        self.dropped = 0
        self.ignored_tail = False
        self._source = Source(path, progress, excerpt)
        self._blocks = self._source.blocks()
        self._data = b""
        self._at = 0
        self._exhausted = False
        self._list_closed = False

    def batches(self) -> Generator[list[Event], None, None]:
        try:
            before = self._open_list()
            self.opening, self.header = before + b"[", read_header(before, b"")
            while not self._list_closed and self._skip_separators():
                yield self._whole_piece() or self._one_by_one()
            self._finish(before)
        except RecursionError:
            raise self._too_deep() from None
        finally:
            self._blocks.close()

    def _fill(self, wanted: int) -> bool:
        """Have `wanted` bytes ready after the cursor. False if the file has fewer."""
        missing = wanted - (len(self._data) - self._at)
        if missing > 0 and not self._exhausted:
            parts = [self._data[self._at :]]
            for block in self._blocks:
                parts.append(block)
                missing -= len(block)
                if missing <= 0:
                    break
            else:
                self._exhausted = True
            self._data, self._at = b"".join(parts), 0
        return missing <= 0

    def _skip_separators(self) -> bool:
        while self._fill(1):
            gap = _SEPARATORS.match(self._data, self._at)
            self._at = gap.end() if gap else self._at
            if self._at < len(self._data):
                return True
        return False

    def _open_list(self) -> bytes:
        """Move past the list's bracket, and return what came before it."""
        if not self._skip_separators():
            raise not_a_trace(self.path, "it is empty")
        self._fill(PIECE_BYTES)
        preamble = _PREAMBLE.match(self._data, self._at)
        self._at = preamble.end() if preamble else self._at
        before = b""
        if self._data.startswith(b"{", self._at):
            before = self._find_list()
        elif not self._data.startswith(b"[", self._at):
            raise not_a_trace(self.path, "it is neither JSON nor gzipped JSON")
        self._at += len(before) + 1
        if not before and not self._events_follow():
            raise not_a_trace(self.path, "it is not a list of events")
        return before

    def _events_follow(self) -> bool:
        """Any JSON list could be a bare event list, and a data set can be large."""
        self._skip_separators()
        self._fill(_FIRST_EVENT_BYTES)
        return self._data.startswith(b"{", self._at) and bool(_PHASE_KEY.search(self._data))

    def _find_list(self) -> bytes:
        size, nested = PIECE_BYTES, None
        while True:
            more = self._fill(size)
            for key in _LIST_KEY.finditer(self._data, self._at):
                before = self._data[self._at : key.end()]
                if not _leaves_object_open(before):
                    return before
                if nested is not None and len(before) > len(nested):
                    return nested  # one namesake is chance; checking any number is quadratic
                nested = before
            if not more or size >= MAX_HEADER_BYTES:
                break
            size *= 2
        if nested is None:
            reach = f" in its first {MAX_HEADER_BYTES >> 20} MiB" if more else ""
            raise not_a_trace(self.path, f"it has no `traceEvents` list{reach}")
        return nested

    def _whole_piece(self) -> list[Event]:
        self._fill(PIECE_BYTES + PIECE_BYTES // 4)
        start = self._at
        cut = _BETWEEN_EVENTS.search(self._data, start + PIECE_BYTES, start + 2 * PIECE_BYTES)
        if cut:
            piece = b"".join((b"[", memoryview(self._data)[start : cut.end()], b"]"))
            if _bracket_depth(piece) <= MAX_NESTING:
                with contextlib.suppress(*UNDECODABLE):
                    events = decode_events(piece)
                    self._at = cut.end()
                    return events
        return []

    def _one_by_one(self) -> list[Event]:
        events, left = [], PIECE_BYTES
        while left > 0 and self._skip_separators():
            if self._data.startswith(b"]", self._at):
                self._at += 1
                self._list_closed = True
                break
            event, size = self._next_event()
            self._at += size
            left -= size
            if event is None:
                self.dropped += 1
            else:
                events.append(event)
        return events

    def _next_event(self) -> tuple[Event | None, int]:
        self._fill(PIECE_BYTES // 4)
        if match := _OBJECT.match(self._data, self._at, self._at + PIECE_BYTES):
            self._check_nesting(match[0])
            if event := self._decoded(match[0]):
                return event, len(match[0])
        data = self._up_to_next_event()
        self._check_nesting(data)
        if event := self._decoded(data):
            return event, len(data)
        # A file that is cut inside `args` can end in a brace too.
        cut_short = self._at + len(data.rstrip()) >= len(self._data) and self._exhausted
        event = None if cut_short else salvage_event(data)
        self.repaired += event is not None
        return event, len(data)

    def _decoded(self, data: bytes) -> Event | None:
        """None unless it is valid JSON."""
        try:
            return decode_event(data)
        except msgspec.ValidationError:
            event, lost = lenient_event(data) or (None, False)
            self.repaired += lost
            return event
        except UNDECODABLE:
            return None

    def _up_to_next_event(self) -> bytes:
        size = PIECE_BYTES // 4
        while True:
            more = self._fill(size)
            data, start = self._data, self._at
            cut = _BETWEEN_EVENTS.search(data, start)
            if cut or not more or size > MAX_EVENT_BYTES:
                break
            size = min(2 * size, MAX_EVENT_BYTES + 1024)
        end = cut.end() if cut else len(data)
        last = _LAST_EVENT.search(data, start, min(end + 1, len(data)))
        if last and (not cut or last.end() < end):
            # The keys after the list can hold lists of objects, but no events.
            self._fill(last.end() - start + PIECE_BYTES)
            if not _PHASE_KEY.search(self._data, self._at + last.end() - start):
                end = last.end()
        if end - start > MAX_EVENT_BYTES:
            raise self._too_large("an event")
        return data[start:end]

    def _finish(self, before: bytes) -> None:
        if self._fill(MAX_HEADER_BYTES + 1):
            raise self._too_large("text after its events", MAX_HEADER_BYTES)
        after = self._data[self._at :].rstrip(b"\0\x1a \t\r\n`")
        self.ignored_tail = bool(_PHASE_KEY.search(after))
        if before:
            self.header = read_header(before, b"" if self.ignored_tail else after)
        closed = self._list_closed and (after.endswith(b"}") or not before)
        self.complete = closed and not self._source.damaged and not self.ignored_tail

    def _check_nesting(self, data: bytes) -> None:
        may_be_deep = data.count(b"[") + data.count(b"{") > MAX_NESTING
        if may_be_deep and _bracket_depth(re.sub(_STRING, b"", data)) > MAX_NESTING:
            raise self._too_deep()

    def _too_deep(self) -> TorchblameError:
        return TorchblameError(
            "trace-too-deep",
            f"{self.path} nests its JSON more than {MAX_NESTING} levels deep, which "
            "torch.profiler never does. Export the trace again.",
        )

    def _too_large(self, what: str, limit: int = MAX_EVENT_BYTES) -> TorchblameError:
        return TorchblameError(
            "trace-event-too-large",
            f"{self.path} has {what} of more than {limit >> 20} MiB, which torch.profiler never "
            "writes. Export the trace again.",
        )


def find_cut(data: bytes) -> int | None:
    """Where an event seems to end, in bytes from the middle of a file."""
    cut = _BETWEEN_EVENTS.search(data)
    return cut.end() if cut and _PHASE_KEY.search(data, cut.end()) else None


def not_a_trace(path: Path, reason: str) -> TorchblameError:
    return TorchblameError(
        "not-a-trace",
        f"{path} is not a torch.profiler trace: {reason}. Pass a recording's folder, or a file "
        "written by export_chrome_trace or tensorboard_trace_handler.",
    )


def _bracket_depth(data: bytes) -> int:
    folded = np.frombuffer(data, np.uint8) | np.uint8(0x20)  # turns [ and ] into { and }
    opens = folded == ord("{")
    brackets = np.flatnonzero(opens | (folded == ord("}")))
    return int(np.cumsum(opens[brackets].view(np.int8) * 2 - 1).max(initial=0))


def _open_brackets(data: bytes) -> int:
    return sum(data.count(pair[:1]) - data.count(pair[1:]) for pair in (b"{}", b"[]"))


def _leaves_object_open(before: bytes) -> bool:
    """Whether the key at the end belongs to some inner object, such as the user's metadata."""
    return _open_brackets(re.sub(_STRING, b"", before)) > 1
