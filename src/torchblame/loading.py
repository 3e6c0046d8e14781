"""Finds what a path holds, a recording or traces, and reads it into a `Run`."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from torchblame.analysis.link import link
from torchblame.analysis.merge import merge
from torchblame.analysis.model import Linked, Options
from torchblame.analysis.reduce import reduce
from torchblame.analysis.run import Run
from torchblame.errors import TorchblameError
from torchblame.store.layout import META_FILE, RUNS_FOLDER, newest_recording, process_folders
from torchblame.store.meta import ProcessMeta
from torchblame.store.reader import read_meta, read_process
from torchblame.store.tables import Process

PathLike = str | os.PathLike[str]
Engine = Literal["serial", "process", "ray"]

_SEARCH_DEPTH = 3  # how far below a given folder a recording may be


class _Family(NamedTuple):
    """A main process and its workers."""

    meta: ProcessMeta
    folder: Path
    workers: list[Path]


def load(
    path: PathLike | Iterable[PathLike] | None = None,
    *,
    include: str | Iterable[str] = (),
    rank: int | None = None,
    stage: str | None = None,
) -> Run:
    """Read a recording, a torch.profiler trace, a folder of traces, or several of one kind.

    With no `path`, it is the newest recording. `include` names installed packages whose lines
    count as your own, `rank` picks one rank, and `stage` the steps to report.
    """
    given = [path] if isinstance(path, str | os.PathLike) else path or []
    packages = (include,) if isinstance(include, str) else tuple(include)
    run = read_run([Path(one) for one in given], Options(packages, stage), rank)
    run.as_html = _inline_html
    return run


def _inline_html(run: Run) -> str:
    from torchblame.report.html import inline_html

    return inline_html(run)


def read_run(
    paths: Sequence[Path],
    options: Options,
    rank: int | None = None,
    engine: Engine = "serial",
    launch: str | None = None,
    process: str | None = None,
) -> Run:
    """`load` for the command line.

    `launch` keeps only the processes of one start of a job. `process` keeps only the main process
    with that id, which is asking for its own summary and so has written all that it has.
    """
    found = {path: _process_folders(path) for path in paths or [_newest()]}
    traces = [path for path, folders in found.items() if not folders]
    if traces and len(traces) < len(found):
        raise TorchblameError(
            "mixed-inputs",
            f"{traces[0]} is not a recording, but other paths are. Report on recordings and on "
            "traces separately, or compare them with `torchblame diff`.",
        )
    if traces:
        return _read_traces(traces, options, rank, engine)
    folders = {folder.resolve() for folders in found.values() for folder in folders}
    families = _select(_families(sorted(folders)), rank, launch, process)
    reduced = [
        reduce(read_process(family.folder), [*map(read_process, family.workers)], options)
        for family in families
    ]
    if process is not None:
        reduced[0].meta.complete = True

    def read_again() -> Iterator[Linked]:
        reported = {meta.id for meta in run.metas}
        for family in families:
            if family.meta.id in reported:
                for folder in (family.folder, *family.workers):
                    yield link(read_process(folder), Options(options.include, run.stage))

    run = merge(reduced, read_again)
    return run


def read_family(paths: Sequence[Path], process: str) -> list[Process]:
    """The main process with that id, then its workers, as they are stored."""
    folders = {folder.resolve() for path in paths for folder in _process_folders(path)}
    family = _select(_families(sorted(folders)), None, None, process)[0]
    return [read_process(folder) for folder in (family.folder, *family.workers)]


def _newest() -> Path:
    newest = newest_recording()
    if newest is None:
        raise TorchblameError(
            "no-recording",
            f"there is no recording in {Path(RUNS_FOLDER).absolute()}. Give the path of one, or "
            "make one with `torchblame run train.py`.",
        )
    return newest


def _process_folders(path: Path) -> list[Path]:
    """The processes at or below `path`; none if it may be a trace, or a folder of them."""
    if not os.path.exists(path):
        raise TorchblameError(
            "no-such-path", f"{path} does not exist. Give a recording's folder, or a trace."
        )
    if path.name == META_FILE or os.path.isfile(path / META_FILE):
        return _with_workers((path if path.is_dir() else path.parent).absolute())
    if folders := process_folders(path):
        return folders
    for depth in range(2, _SEARCH_DEPTH + 2):
        if metas := sorted(path.glob("*/" * depth + META_FILE)):
            return [meta.parent for meta in metas]
    return []


def _with_workers(main: Path) -> list[Path]:
    folders, main_id = [main], read_meta(main).id
    for folder in process_folders(main.parent):
        with contextlib.suppress(TorchblameError):  # not asked for, so it may be damaged
            if read_meta(folder).parent == main_id:
                folders.append(folder)
    return folders


def _families(folders: list[Path]) -> list[_Family]:
    metas = {folder: read_meta(folder) for folder in folders}
    families = {m.id: _Family(m, folder, []) for folder, m in metas.items() if m.role == "main"}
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


def _select(
    families: list[_Family], rank: int | None, launch: str | None, process: str | None
) -> list[_Family]:
    families = [
        f for f in families if launch in (None, f.meta.launch) and process in (None, f.meta.id)
    ]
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


def _read_traces(paths: list[Path], options: Options, rank: int | None, engine: Engine) -> Run:
    # The importers take a while to load, and a recording's summary is waited for.
    from torchblame.engines import reduce_traces
    from torchblame.importers import find_traces, read_group
    from torchblame.importers.slices import slices

    def read_again() -> Iterator[Linked]:
        for group in find_traces(paths):
            for process in read_group(group, None):
                if process.meta.role == "main":  # its workers follow it
                    wanted = rank in (None, process.meta.rank or 0)
                if wanted:
                    yield from (link(part, options) for part in slices(process))

    reduce_one = functools.partial(reduce, options=options)
    return merge(reduce_traces(paths, reduce_one, engine, rank), read_again)
