"""Finds each line of one run in the other, by its stored source."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from itertools import product, takewhile
from typing import Any, NamedTuple, TypeVar

_LEAST_FILE_LIKENESS = 0.5
_LEAST_LINE_LIKENESS = 0.6

T = TypeVar("T", str, int, tuple[str, int])
Functions = Mapping[int, str]  # the lines of a file that cost something, with their functions


class Side(NamedTuple):
    lines: Mapping[str, Functions]  # by file
    sources: Mapping[str, str]

    def text(self, file: str) -> list[str]:
        """Indentation is left out, so that wrapping code in a `with` changes no line."""
        source = self.sources.get(file)
        return [line.strip() for line in source.split("\n")] if source else []


def match_lines(before: Side, after: Side) -> dict[tuple[str, int], tuple[str, int]]:
    """From BEFORE's file and line to AFTER's, for those that cost something in either."""
    pairs = {}
    for old, new in _match_files(before, after):
        costly = before.lines.get(old, {}), after.lines.get(new, {})
        texts = before.text(old), after.text(new)
        numbers = _by_text(*texts, *costly) if all(texts) else _by_function(*costly)
        for first, second in numbers.items():
            if first in costly[0] or second in costly[1]:
                pairs[old, first] = new, second
    return pairs | _moved(before, after, pairs)


def _match_files(before: Side, after: Side) -> list[tuple[str, str]]:
    """Alike in text, or of one name; the longer the shared end of their paths, the better."""
    same = {file for file, text in before.sources.items() if after.sources.get(file) == text}
    sides = [
        {
            file: (_parts(file), set(side.text(file)) - {""})
            for file in {*side.lines, *side.sources} - same
        }
        for side in (before, after)
    ]
    scored = []
    for (old, (old_path, old_text)), (new, (new_path, new_text)) in product(
        *(side.items() for side in sides)
    ):
        shared = sum(takewhile(bool, map(str.__eq__, old_path, new_path)))
        likeness = 2 * len(old_text & new_text) / max(len(old_text) + len(new_text), 1)
        is_alike = likeness >= _LEAST_FILE_LIKENESS
        if is_alike or shared:
            scored.append(((is_alike, shared, likeness), old, new))
    return [*((file, file) for file in same), *_best_pairs(scored)]


def _parts(file: str) -> list[str]:
    return file.replace("\\", "/").split("/")[::-1]


def _by_text(old: list[str], new: list[str], costly: Functions, now: Functions) -> dict[int, int]:
    if old == new:
        return {line: line for line in {*costly, *now}}
    pairs: dict[int, int] = {}
    edits: list[tuple[int, int]] = []
    for kind, i, i_end, j, j_end in SequenceMatcher(None, old, new, False).get_opcodes():
        before, after = range(i + 1, i_end + 1), range(j + 1, j_end + 1)
        if kind == "equal":
            pairs.update(zip(before, after, strict=True))
        elif kind == "replace":
            edits += product((n for n in before if n in costly), (n for n in after if n in now))
    # A line that is still somewhere in the other text has moved; it wasn't edited.
    left = {old[n - 1] for n in range(1, len(old) + 1) if n not in pairs}
    kept = set(pairs.values())
    left &= {new[n - 1] for n in range(1, len(new) + 1) if n not in kept}
    scored = [
        (SequenceMatcher(None, old[i - 1], new[j - 1]).ratio(), i, j)
        for i, j in edits
        if old[i - 1] not in left and new[j - 1] not in left
    ]
    return pairs | dict(_best_pairs(row for row in scored if row[0] >= _LEAST_LINE_LIKENESS))


def _by_function(costly: Functions, now: Functions) -> dict[int, int]:
    """With no source, as in a trace: a function's lines keep their order, if not their numbers."""
    pairs = {line: line for line in costly if costly[line] == now.get(line)}
    by_name: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((costly, now)):
        for line in sorted(lines):
            by_name[lines[line]][side].append(line)
    for old, new in by_name.values():
        if len(old) == len(new):
            pairs.update(zip(old, new, strict=True))
    return pairs


def _moved(
    before: Side, after: Side, pairs: dict[tuple[str, int], tuple[str, int]]
) -> dict[tuple[str, int], tuple[str, int]]:
    """Lines left over that have the same text, in any file."""
    by_text: dict[str, tuple[list[tuple[str, int]], ...]] = defaultdict(lambda: ([], []))
    for index, (side, taken) in enumerate(((before, set(pairs)), (after, set(pairs.values())))):
        for file in sorted(side.lines):
            text = side.text(file)
            for line in sorted(side.lines[file]):
                if (file, line) not in taken and 0 < line <= len(text):
                    by_text[text[line - 1]][index].append((file, line))
    scored = [
        (before.lines[old[0]][old[1]] == after.lines[new[0]][new[1]], old, new)
        for places in by_text.values()
        for old, new in product(*places)
    ]
    return dict(_best_pairs(scored))


def _best_pairs(scored: Iterable[tuple[Any, T, T]]) -> list[tuple[T, T]]:
    """Each item at most once, the highest scores first."""
    pairs: dict[T, T] = {}
    taken = set()
    in_order = sorted(scored, key=lambda row: row[1:])
    for _, old, new in sorted(in_order, key=lambda row: row[0], reverse=True):
        if old not in pairs and new not in taken:
            pairs[old] = new
            taken.add(new)
    return list(pairs.items())
