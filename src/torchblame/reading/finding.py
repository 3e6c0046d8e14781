"""Finds the processes that a path holds, and chooses among them."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from torchblame.errors import TorchblameError
from torchblame.store.layout import (
    HEARTBEAT_FILE,
    META_FILE,
    RUNS_FOLDER,
    newest_recording,
    process_folders,
)
from torchblame.store.live import meta_from_heartbeat
from torchblame.store.meta import ProcessMeta
from torchblame.store.reader import read_meta
from torchblame.store.runs import Member, RunGroup, newest_run, sort_into_runs

_SEARCH_DEPTH = 3  # how far below a given folder a recording may be


class Family(NamedTuple):
    """A main process and its workers."""

    meta: ProcessMeta
    folder: Path
    workers: list[Path]


def newest() -> Path:
    newest = newest_recording()
    if newest is None:
        raise TorchblameError(
            "no-recording",
            f"there is no recording in {Path(RUNS_FOLDER).absolute()}. Give the path of one, or "
            "make one with `torchblame run train.py`.",
        )
    return newest


def folders_at(path: Path) -> list[Path]:
    """The processes at or below `path`; none if it may be a trace, or a folder of them."""
    if not os.path.exists(path):
        raise TorchblameError(
            "no-such-path", f"{path} does not exist. Give a recording's folder, or a trace."
        )
    if path.name == META_FILE or os.path.isfile(path / META_FILE):
        return _with_workers((path if path.is_dir() else path.parent).absolute())
    for depth in range(1, _SEARCH_DEPTH + 2):
        written, beating = (
            {file.parent for file in path.glob("*/" * depth + name)}
            for name in (META_FILE, HEARTBEAT_FILE)
        )
        if folders := written | _worth_reading(beating - written, written):
            return sorted(folders)
    return []


def _worth_reading(unwritten: set[Path], written: set[Path]) -> set[Path]:
    """Of the processes with only a heartbeat so far, all but those that may only start others."""
    metas = {folder: meta for folder in unwritten if (meta := meta_from_heartbeat(folder))}
    launches = {meta.run_id for meta in metas.values() if meta.rank is not None}
    if any(meta.rank is None for meta in metas.values()):
        launches |= {meta.run_id for meta in map(read_meta, written) if meta.role == "main"}
    # A launcher is older than what it starts.
    by_start = sorted(metas, key=lambda folder: metas[folder].epoch_offset_ns)
    youngest = {metas[folder].run_id: folder for folder in by_start}
    ranks = {folder for folder, meta in metas.items() if meta.rank is not None}
    return ranks | {folder for launch, folder in youngest.items() if launch not in launches}


def _with_workers(main: Path) -> list[Path]:
    folders, main_id = [main], read_meta(main).id
    for folder in process_folders(main.parent):
        with contextlib.suppress(TorchblameError):  # not asked for, so it may be damaged
            if read_meta(folder).parent == main_id:
                folders.append(folder)
    return folders


def group_families(folders: list[Path]) -> list[Family]:
    metas = {folder: read_meta(folder) for folder in folders}
    families = {m.id: Family(m, folder, []) for folder, m in metas.items() if m.role == "main"}
    if not families:
        raise TorchblameError(
            "only-workers",
            f"{folders[0]} is a DataLoader worker, with no training process beside it. "
            "Give the whole recording's folder.",
        )
    workers = {meta.id: folder for folder, meta in metas.items() if meta.role == "worker"}
    for folder in workers.values():
        if family := families.get(metas[folder].parent or ""):
            family.workers.append(folder)
    return sorted(families.values(), key=lambda family: (family.meta.rank or 0, family.meta.id))


def select_families(
    families: list[Family],
    rank: int | None,
    launch: str | None,
    process: str | None,
    run: int | None = None,
    member: str | None = None,
) -> list[Family]:
    """Those of one run: the one with that number, else the newest (of `launch`, or with the
    process `member`, if given)."""
    runs = [] if process else _runs(families)
    if member:
        runs = [one for one in runs if any(meta.id == member for meta in one.metas)]
    ids = {process} if process else _ids_of_run(runs, run, launch)
    families = [family for family in families if family.meta.id in ids]
    if not families:
        raise TorchblameError(
            "no-recording",
            "this run recorded nothing. Check that the program imports torch, and that "
            "--ranks names one of its ranks.",
        )
    chosen = [family for family in families if rank in (None, family.meta.rank or 0)]
    if not chosen:
        ranks = ", ".join(map(str, sorted({family.meta.rank or 0 for family in families})))
        raise TorchblameError(
            "no-such-rank", f"there is no rank {rank} in this recording. Choose from: {ranks}."
        )
    return chosen


def other_runs(families: list[Family], selected: list[Family]) -> str | None:
    """What to tell the reader if `selected` are not of the only run."""
    runs = _runs(families)
    if len(runs) < 2:
        return None
    wanted = selected[0].meta.id
    number = next(n for n, run in enumerate(runs, 1) if any(m.id == wanted for m in run.metas))
    started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(runs[number - 1].start_ns / 1e9))
    return (
        f"this is run {number} of {len(runs)} in the recording, started {started}. "
        "--run N picks another; 1 is the oldest."
    )


def _runs(families: list[Family]) -> list[RunGroup]:
    return sort_into_runs(Member.of(family.meta, family.folder) for family in families)


def _ids_of_run(runs: list[RunGroup], number: int | None, launch: str | None) -> set[str]:
    if number is None:
        runs = [run for run in runs if launch is None or run.has_launch(launch)]
        return {meta.id for meta in newest_run(runs).metas} if runs else set()
    if not 1 <= number <= len(runs):
        choice = f"Choose from 1 to {len(runs)}" if len(runs) > 1 else "It holds only run 1"
        raise TorchblameError(
            "no-such-run", f"there is no run {number} in this recording. {choice}."
        )
    return {meta.id for meta in runs[number - 1].metas}
