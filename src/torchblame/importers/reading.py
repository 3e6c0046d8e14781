"""Reads one file's events into frames."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from torchblame.importers.frames import as_frame
from torchblame.importers.parsing.events import Header
from torchblame.importers.parsing.files import Parsed, in_parts, parse
from torchblame.importers.parsing.scanner import Scanner
from torchblame.importers.parsing.source import Progress
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.store.schema import NONE


@dataclass
class Reading:
    header: Header
    complete: bool
    ignored_tail: bool
    frames: dict[str, pl.DataFrame]  # by kind of event
    counts: Counter[str]  # of events: repaired, dropped, bad_times
    unknown: Counter[str]  # by category


def read_events(path: Path, words: Vocabulary, progress: Progress | None, cores: int) -> Reading:
    parts = []
    with in_parts(path, cores) as parsed_parts:
        for parsed, own_words, size in parsed_parts or ():
            parts.append((_in_frames(parsed), own_words))
            if progress:
                progress(size)
    if parts:
        if _were_cut_well([reading for reading, _ in parts]):
            return _joined([_renumbered(*parts.pop(0), words) for _ in range(len(parts))])
        parts, progress = [], None
    return _in_frames(parse(Scanner(path, progress), words))


def _in_frames(parsed: Parsed) -> Reading:
    """Takes the batches out, so that a large trace is never held twice."""
    frames = {}
    for kind, batches in parsed.batches.items():
        events = sum(batch.size for batch in batches)
        parts = [as_frame(batches.pop(0)) for _ in range(len(batches))]
        frames[kind] = pl.concat(parts, rechunk=False)
        parsed.counts["bad_times"] += events - frames[kind].height
    ending = parsed.complete, parsed.ignored_tail
    return Reading(parsed.header, *ending, frames, parsed.counts, parsed.unknown)


def _were_cut_well(parts: list[Reading]) -> bool:
    """A cut that fell inside an event leaves a broken one, or a list that closes early."""
    *first, last = parts
    return not last.ignored_tail and all(p.complete and not p.counts["dropped"] for p in first)


def _renumbered(reading: Reading, own: Vocabulary, words: Vocabulary) -> Reading:
    def ids(numbers: list[int]) -> pl.Series:
        return pl.Series([*numbers, NONE], dtype=pl.Int32)  # NONE indexes from the end

    names = ids([words.names[name] for name in own.names])
    functions = ids([words.functions[name] for name in own.functions])
    inputs = ids([words.inputs[text] for text in own.inputs])
    call_stacks = ids([words.call_stacks[text] for text in own.call_stacks])
    threads = {number: words.threads[key] for key, number in own.threads.items()}
    words.thread_names |= own.thread_names
    columns = {
        "ops": {"name": names, "call_stack": call_stacks}
        | dict.fromkeys(("dims", "values", "types"), inputs),
        "waits": {},
        "collectives": {"name": names, "group": names},
        "python": {"name": functions},
        "allocs": {"device": names},
        "ooms": {"device": names},
    }
    for kind, frame in reading.frames.items():
        lookups = columns.get(kind, {"name": names}).items()
        frame = frame.with_columns(new.gather(frame[name]).alias(name) for name, new in lookups)
        if "thread" in frame.columns and any(old != new for old, new in threads.items()):
            frame = frame.with_columns(pl.col("thread").replace(threads))
        reading.frames[kind] = frame
    return reading


def _joined(parts: list[Reading]) -> Reading:
    last = parts[-1]
    return Reading(
        last.header,
        last.complete,
        last.ignored_tail,
        {kind: pl.concat([p.frames[kind] for p in parts], rechunk=False) for kind in last.frames},
        sum((part.counts for part in parts), Counter()),
        sum((part.unknown for part in parts), Counter()),
    )
