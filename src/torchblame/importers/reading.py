"""Reads one file's events into frames: in one pass, or a large file in parts at the same time."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import polars as pl

from torchblame.importers.columns import Collector
from torchblame.importers.events import Header
from torchblame.importers.pool import map_in_pool
from torchblame.importers.scanner import PIECE_BYTES, Scanner, find_cut
from torchblame.importers.source import Excerpt, Progress, is_plain
from torchblame.importers.vocabulary import Vocabulary
from torchblame.store.schema import NONE

PART_BYTES = 32 << 20
FEWEST_PARTS = 6  # or starting the processes takes longer than they save
MOST_WORKERS = 4  # each holds Polars and a part, about 130 MB


@dataclass
class Reading:
    header: Header
    complete: bool
    ignored_tail: bool
    frames: dict[str, pl.DataFrame]  # as `Collector.finish` gives them
    counts: Counter[str]  # of events: repaired, dropped, bad_times
    unknown: Counter[str]  # by category


def read_events(path: Path, words: Vocabulary, progress: Progress | None, cores: int) -> Reading:
    if cores > 1 and len(excerpts := _excerpts(path)) >= FEWEST_PARTS:
        parts = map_in_pool(
            _read_part,
            [(path, excerpt) for excerpt in excerpts],
            min(cores, MOST_WORKERS),
            lambda index: progress(excerpts[index].size) if progress else None,
        )
        if _were_cut_well([reading for reading, _ in parts]):
            return _joined([_renumbered(*parts.pop(0), words) for _ in excerpts])
        del parts
        progress = None
    return _read(Scanner(path, progress), words)


def _read(scanner: Scanner, words: Vocabulary) -> Reading:
    collector = Collector(words)
    for events in scanner.batches():
        collector.add(events)
    frames = collector.finish()
    counts = Counter(
        repaired=scanner.repaired, dropped=scanner.dropped, bad_times=collector.bad_times
    )
    ending = scanner.complete, scanner.ignored_tail
    return Reading(scanner.header, *ending, frames, counts, collector.unknown)


def _read_part(path: Path, excerpt: Excerpt) -> tuple[Reading, Vocabulary]:
    words = Vocabulary()
    return _read(Scanner(path, excerpt=excerpt), words), words


def _excerpts(path: Path) -> list[Excerpt]:
    """Each is dressed as a whole trace. A compressed file can't be entered in the middle."""
    if not is_plain(path) or (size := path.stat().st_size) < FEWEST_PARTS * PART_BYTES:
        return []
    scanner = Scanner(path)
    with contextlib.closing(scanner.batches()) as batches:
        next(batches, None)
    cuts = [0]
    with open(path, "rb") as file:
        for offset in range(len(scanner.opening) + PART_BYTES, size, PART_BYTES):
            file.seek(offset)
            if (cut := find_cut(file.read(min(PIECE_BYTES, PART_BYTES)))) is not None:
                cuts.append(offset + cut)
    return [
        Excerpt(scanner.opening * (start > 0), start, end - start, b"]}" * (end < size))
        for start, end in pairwise([*cuts, size])
    ]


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
