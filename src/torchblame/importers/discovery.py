"""Finds the trace files under the user's paths, and which are windows of the same process."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchblame.errors import TorchblameError
from torchblame.importers.parsing.columns import kind_of
from torchblame.importers.parsing.scanner import Scanner, not_a_trace
from torchblame.importers.parsing.vocabulary import plain_id

# The first of these that is there gives the process id.
_WORK = ("ops", "untyped", "launches", "annotations", "python", "kernels", "copies", "fills")
_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_=]?(\d{1,6})(?!\d)", re.IGNORECASE)


@dataclass
class TraceGroup:
    """Files that seem to come from one process."""

    files: list[Path]
    rank: int | None = None  # for files that don't state theirs
    notes: list[tuple[str, str]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def find_traces(paths: Sequence[Path]) -> list[TraceGroup]:
    """In order of rank. A file that is named must be a trace; one in a folder may be skipped."""
    if len(paths) == 1 and paths[0].exists() and not paths[0].is_dir():
        return [TraceGroup([paths[0]])]  # not opened here, so that a pipe works
    origins: dict[Path, tuple[int | None, str]] = {}
    skipped: list[TorchblameError] = []
    for path in paths:
        origins |= _in_folder(path, skipped) if path.is_dir() else {path: _origin(path)}

    files = defaultdict(list)
    for path in {path.resolve(): path for path in origins}.values():
        files[origins[path]].append(path)
    groups = [TraceGroup(members, rank) for (rank, _), members in files.items()]
    notes = _number_ranks(groups) + ([skipped_note(skipped)] if skipped else [])
    groups.sort(key=lambda group: group.rank or 0)
    groups[0].notes = notes
    return groups


def skipped_note(errors: Sequence[TorchblameError]) -> tuple[str, str]:
    others = f", and {len(errors) - 1} more" if len(errors) > 1 else ""
    return "trace-skipped", f"Skipped a file{others}. {errors[0].message}"


def _in_folder(folder: Path, skipped: list[TorchblameError]) -> dict[Path, tuple[int | None, str]]:
    """The folder's own traces, or failing that those of its subfolders."""
    failures = {}
    for candidates in (folder.glob("*"), folder.glob("*/**/*")):
        found = {}
        for path in sorted(candidates):
            if path.is_file() and not path.name.startswith("."):
                try:
                    found[path] = _origin(path)
                except TorchblameError as error:
                    if path.name.lower().endswith((".json", ".json.gz")):
                        failures[path] = error
        if found:
            skipped.extend(failures.values())
            return found
    detail = f" {next(iter(failures.values())).message}" if failures else ""
    raise TorchblameError(
        "no-traces",
        f"{folder} holds neither a recording nor a torch.profiler trace."
        + (detail or " Record one with `torchblame run train.py`."),
    )


def _origin(path: Path) -> tuple[int | None, str]:
    """The rank, and a name for the process, from the beginning of the file."""
    scanner = Scanner(path)
    with contextlib.closing(scanner.batches()) as batches:
        for events in batches:
            work = {kind_of(e.cat): e.pid for e in events if e.ph == "X" and e.dur >= 0}
            if pids := [work[kind] for kind in _WORK if kind in work]:
                rank, in_name = scanner.header.rank, _RANK_IN_NAME.findall(path.name)
                if rank is None and in_name:
                    rank = int(in_name[-1])
                return rank, f"{scanner.header.host} {plain_id(pids[0])}"
    raise not_a_trace(path, "it has no operator, kernel or Python event")


def _number_ranks(groups: list[TraceGroup]) -> list[tuple[str, str]]:
    """Several processes must be told apart even if their traces name no rank."""
    if len(groups) < 2 or any(group.rank is not None for group in groups):
        return []
    for rank, group in enumerate(groups):
        group.rank = rank
    message = (
        f"The traces come from {len(groups)} processes and name no rank, so they are numbered in "
        "the order of their files and averaged. Pass one file to see it alone."
    )
    return [("trace-no-ranks", message)]
