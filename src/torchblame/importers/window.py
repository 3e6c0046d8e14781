"""One trace file: a profiling window of one process."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from torchblame.importers.columns import Collector
from torchblame.importers.events import Header
from torchblame.importers.rows import MAX_DURATION_US
from torchblame.importers.scanner import Scanner, not_a_trace
from torchblame.importers.source import Progress
from torchblame.importers.vocabulary import Vocabulary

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
    mistimed = _drop_mistimed(frames)
    if not any(frame.height for frame in frames.values()):
        cut = "" if scanner.complete else " before it is cut short"
        raise not_a_trace(path, f"it has no operator, kernel or Python event{cut}")
    notes = _notes(scanner, collector, collector.bad_times + mistimed)
    return Window(path, scanner.header, scanner.complete, frames, *_span(frames), notes)


def _drop_mistimed(frames: dict[str, pl.DataFrame]) -> int:
    """CUPTI leaves a zero or garbage where it lost a time. A clock may really start at zero."""
    start = pl.col("start_ns")
    starts = pl.concat([frame["start_ns"] for frame in frames.values()])
    stamped = starts if (starts > 0).all() else starts.filter(starts > 0)
    if stamped.is_empty():
        return 0
    sample = stamped.gather_every(len(stamped) // 1000 + 1).sort()
    middle, reach = sample[len(sample) // 2], MAX_DURATION_US * 1000
    first, last = stamped.to_frame().select(first=start.min(), last=start.max()).row(0)
    plausible = start.is_between(middle - reach, middle + reach)
    if first > max(LOST_CLOCK_NS, min(last - first, reach)):
        plausible &= start > 0
    dropped = 0
    for kind, frame in frames.items():
        if count := frame.select((~plausible).sum()).item():
            frames[kind] = frame.filter(plausible)
            dropped += count
    return dropped


def _span(frames: dict[str, pl.DataFrame]) -> tuple[int, int]:
    start, starts, ends = pl.col("start_ns"), [], []
    for kind, frame in frames.items():
        if frame.height:
            # An instant gets a nanosecond, so that one at the very end is inside.
            end = start + (pl.col("dur_ns").clip(1) if "dur_ns" in frame.columns else 1)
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
        message = f"dropped {_events(bad_times)} with a zero, negative, missing or impossible time"
        notes.append(("trace-bad-times", f"{name}: {message}."))
    if collector.unknown:
        kinds = ", ".join(f"{kind[:40]} ({n:,})" for kind, n in collector.unknown.most_common(5))
        message = f"skipped {_events(collector.unknown.total())} of unknown kinds: {kinds}"
        notes.append(("trace-unknown-events", f"{name}: {message}."))
    return notes


def _events(count: int) -> str:
    return f"{count:,} event{'s' * (count != 1)}"
