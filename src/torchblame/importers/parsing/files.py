"""Parses one file: in one pass, or a large one in parts at the same time."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from torchblame.errors import TorchblameError
from torchblame.importers.parsing.columns import Collector
from torchblame.importers.parsing.events import Header
from torchblame.importers.parsing.rows import Batch
from torchblame.importers.parsing.scanner import PIECE_BYTES, Scanner, find_cut
from torchblame.importers.parsing.source import Excerpt, is_plain
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.importers.pool import count_cores, results_from_pool

PART_BYTES = 16 << 20
# With fewer, starting the processes takes longer than they save, unless Polars loads meanwhile.
FEWEST_PARTS = 4
_LEAST_BYTES_AHEAD = 4 << 20
_MOST_WORKERS = 8


@dataclass
class Parsed:
    header: Header
    complete: bool
    ignored_tail: bool
    batches: dict[str, list[Batch]]  # by kind of event
    counts: Counter[str]  # of events: repaired, dropped
    unknown: Counter[str]  # by category


# In the file's order, each with its own numbering and its bytes.
Parts = Iterator[tuple[Parsed, Vocabulary, int]]

_begun: dict[Path, Parts] = {}


def parse(scanner: Scanner, words: Vocabulary) -> Parsed:
    collector = Collector(words)
    for events in scanner.batches():
        collector.add(events)
    counts = Counter(repaired=scanner.repaired, dropped=scanner.dropped)
    ending = scanner.complete, scanner.ignored_tail
    return Parsed(scanner.header, *ending, collector.finish(), counts, collector.unknown)


@contextlib.contextmanager
def parsing_ahead(paths: Sequence[Path]) -> Iterator[None]:
    """If that is one trace, other processes begin on it now. `in_parts` takes their work over."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(TorchblameError, OSError):  # left for the reading to report
            path, cores = paths[0], count_cores()
            excerpts = _excerpts(path, _LEAST_BYTES_AHEAD) if len(paths) == 1 < cores else []
            if excerpts and not is_own(path):
                _begun[path] = stack.enter_context(_pool(path, excerpts, cores))
                stack.callback(_begun.clear)
        yield


@contextlib.contextmanager
def in_parts(path: Path, cores: int) -> Iterator[Parts | None]:
    """None for a file that is better parsed in one pass."""
    if path in _begun:
        yield _begun.pop(path)
    elif cores > 1 and (excerpts := _excerpts(path, FEWEST_PARTS * PART_BYTES)):
        with _pool(path, excerpts, cores) as parts:
            yield parts
    else:
        yield None


def is_own(path: Path) -> bool:
    """A pipe can't be read twice, so it is read like any other trace."""
    if not path.is_file():
        return False
    with contextlib.suppress(TorchblameError), contextlib.closing(Scanner(path).batches()) as found:
        return any(event.ph == "M" and event.args.own for event in next(found, [])[:1])
    return False


def _pool(
    path: Path, excerpts: list[Excerpt], cores: int
) -> contextlib.AbstractContextManager[Parts]:
    real = path.resolve()  # another process lacks our `/dev/fd`
    calls = [(real, excerpt) for excerpt in excerpts]
    return results_from_pool(_parse_part, calls, min(cores, len(calls), _MOST_WORKERS))


def _parse_part(path: Path, excerpt: Excerpt) -> tuple[Parsed, Vocabulary, int]:
    words = Vocabulary()
    return parse(Scanner(path, excerpt=excerpt), words), words, excerpt.size


def _excerpts(path: Path, least_bytes: int) -> list[Excerpt]:
    """Each is dressed as a whole trace. A compressed file can't be entered in the middle."""
    if not is_plain(path.resolve()) or (size := path.stat().st_size) < least_bytes:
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
