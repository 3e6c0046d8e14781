"""One trace file: a profiling window of one process."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from torchblame.importers.frames import MAX_DURATION_US
from torchblame.importers.parsing.events import Header
from torchblame.importers.parsing.scanner import not_a_trace
from torchblame.importers.parsing.source import Progress
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.importers.reading import Reading, read_events

# Events at or before zero are unstamped if the others begin later than this, and than their span.
LOST_CLOCK_NS = 60 * 10**9


@dataclass
class Window:
    path: Path
    header: Header
    complete: bool
    frames: dict[str, pl.DataFrame]  # by kind of event
    start_ns: int  # on the clock of `frames`
    end_ns: int
    notes: list[tuple[str, str]]

    @property
    def epoch_start_ns(self) -> int:
        return self.header.base_ns + self.start_ns

    @property
    def epoch_end_ns(self) -> int:
        return self.header.base_ns + self.end_ns


def read_window(path: Path, words: Vocabulary, progress: Progress | None, cores: int) -> Window:
    reading = read_events(path, words, progress, cores)
    frames = reading.frames
    reading.counts["bad_times"] += _drop_mistimed(frames)
    work = {kind: frame for kind, frame in frames.items() if kind != "waits"}
    if not any(frame.height for frame in work.values()):
        cut = "" if reading.complete else " before it is cut short"
        raise not_a_trace(path, f"it has no operator, kernel or Python event{cut}")
    notes = _notes(path.name, reading)
    return Window(path, reading.header, reading.complete, frames, *_span(work), notes)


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
    if len(stamped) == len(starts) and middle - reach <= first and last <= middle + reach:
        return 0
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


def _notes(name: str, reading: Reading) -> list[tuple[str, str]]:
    notes = []
    repaired, dropped, bad_times = (reading.counts[k] for k in ("repaired", "dropped", "bad_times"))
    if reading.ignored_tail:
        message = "has more events after the end of its list, and they were not read"
        notes.append(("trace-extra-text", f"{name} {message}. Keep one trace in each file."))
    elif not reading.complete:
        message = "is cut short; figures cover only the events before the cut"
        notes.append(("trace-truncated", f"{name} {message}. Copy or export it again."))
    if repaired:
        message = "with invalid JSON (stray quotes, backslashes or bytes, inf or nan)"
        notes.append(("trace-repaired", f"{name}: repaired {_events(repaired)} {message}."))
    if dropped:
        message = f"dropped {_events(dropped)} that could not be read"
        notes.append(("trace-events-dropped", f"{name}: {message}."))
    if bad_times:
        message = f"dropped {_events(bad_times)} with a zero, negative, missing or impossible time"
        notes.append(("trace-bad-times", f"{name}: {message}."))
    if reading.unknown:
        kinds = ", ".join(f"{kind[:40]} ({n:,})" for kind, n in reading.unknown.most_common(5))
        message = f"skipped {_events(reading.unknown.total())} of unknown kinds: {kinds}"
        notes.append(("trace-unknown-events", f"{name}: {message}."))
    return notes


def _events(count: int) -> str:
    return f"{count:,} event{'s' * (count != 1)}"
