"""One trace file: a profiling window of one process."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from torchblame.importers.columns import Collector, Vocabulary
from torchblame.importers.events import Header
from torchblame.importers.scanner import Scanner, not_a_trace
from torchblame.importers.source import Progress

# Events at or before zero are unstamped if the others begin later than this, and than their span.
LOST_CLOCK_NS = 60 * 10**9


@dataclass
class Window:
    path: Path
    header: Header
    complete: bool
    frames: dict[str, pl.DataFrame]  # as `Collector.finish` gives them
    start_ns: int  # on the clock of `frames`
    end_ns: int
    notes: list[tuple[str, str]]

    @property
    def epoch_start_ns(self) -> int:
        return self.header.base_ns + self.start_ns

    @property
    def epoch_end_ns(self) -> int:
        return self.header.base_ns + self.end_ns


def read_window(path: Path, words: Vocabulary, progress: Progress | None = None) -> Window:
    scanner, collector = Scanner(path, progress), Collector(words)
    for events in scanner.batches():
        collector.add(events)
    frames = collector.finish()
    unstamped = _drop_unstamped(frames)
    if not any(frame.height for frame in frames.values()):
        cut = "" if scanner.complete else " before it is cut short"
        raise not_a_trace(path, f"it has no operator, kernel or Python event{cut}")
    notes = _notes(scanner, collector, collector.bad_times + unstamped)
    return Window(path, scanner.header, scanner.complete, frames, *_span(frames), notes)


def _drop_unstamped(frames: dict[str, pl.DataFrame]) -> int:
    """CUPTI leaves a zero where it lost a time. A clock that really starts at zero is left be."""
    start = pl.col("start_ns")
    affected = [kind for kind, frame in frames.items() if (frame["start_ns"] <= 0).any()]
    if not affected:
        return 0
    stamped = pl.concat([frame.select(start.filter(start > 0)) for frame in frames.values()])
    first, last = stamped.select(first=start.min(), last=start.max()).row(0)
    if first is None or first <= max(LOST_CLOCK_NS, last - first):
        return 0
    dropped = 0
    for kind in affected:
        kept = frames[kind].filter(start > 0)
        dropped += frames[kind].height - kept.height
        frames[kind] = kept
    return dropped


def _span(frames: dict[str, pl.DataFrame]) -> tuple[int, int]:
    start, starts, ends = pl.col("start_ns"), [], []
    for kind, frame in frames.items():
        if frame.height:
            end = start + pl.col("dur_ns") if "dur_ns" in frame.columns else start
            starts.append(frame.select(start.min()).item())
            if kind == "kernels":
                # A stream ends with its last kernel; an earlier one that outlasts it is mistimed.
                last = frame.group_by("device", "stream").agg(end.get(start.arg_max()))
                ends.append(last.select(start.max()).item())
            else:
                ends.append(frame.select(end.max()).item())
    return min(starts), max(ends)


def _notes(scanner: Scanner, collector: Collector, bad_times: int) -> list[tuple[str, str]]:
    notes, name = [], scanner.path.name
    if scanner.ignored_tail:
        message = "has more events after the end of its list, and they were not read"
        notes.append(("trace-extra-text", f"{name} {message}. Keep one trace in each file."))
    elif not scanner.complete:
        message = "is cut short; figures cover only the events before the cut"
        notes.append(("trace-truncated", f"{name} {message}. Copy or export it again."))
    if scanner.repaired:
        message = "with invalid JSON (stray quotes, backslashes or bytes, inf or nan)"
        notes.append(("trace-repaired", f"{name}: repaired {_events(scanner.repaired)} {message}."))
    if scanner.dropped:
        message = f"dropped {_events(scanner.dropped)} that could not be read"
        notes.append(("trace-events-dropped", f"{name}: {message}."))
    if bad_times:
        message = f"dropped {_events(bad_times)} with a zero, negative or missing time"
        notes.append(("trace-bad-times", f"{name}: {message}."))
    if collector.unknown:
        kinds = ", ".join(f"{kind[:40]} ({n:,})" for kind, n in collector.unknown.most_common(5))
        message = f"skipped {_events(collector.unknown.total())} of unknown kinds: {kinds}"
        notes.append(("trace-unknown-events", f"{name}: {message}."))
    return notes


def _events(count: int) -> str:
    return f"{count:,} event{'s' * (count != 1)}"
