"""Reads a recording or traces into a `Run`."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from torchblame.analysis.link.linker import link
from torchblame.analysis.merge import merge
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import Linked, Options
from torchblame.analysis.reduce import reduce
from torchblame.errors import TorchblameError
from torchblame.reading.finding import folders_at, group_families, newest, select_families
from torchblame.store.reader import read_process
from torchblame.store.tables import Process

PathLike = str | os.PathLike[str]
Engine = Literal["serial", "process", "ray"]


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
    run_id: str | None = None,
    process: str | None = None,
) -> Run:
    """`load` for the command line.

    `run_id` keeps only the processes of one start of a job. `process` keeps only the main process
    with that id, which is asking for its own summary and so has written all that it has.
    """
    found = {path: folders_at(path) for path in paths or [newest()]}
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
    families = select_families(group_families(sorted(folders)), rank, run_id, process)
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
    folders = {folder.resolve() for path in paths for folder in folders_at(path)}
    family = select_families(group_families(sorted(folders)), None, None, process)[0]
    return [read_process(folder) for folder in (family.folder, *family.workers)]


def _read_traces(paths: list[Path], options: Options, rank: int | None, engine: Engine) -> Run:
    # The importers take a while to load, and a recording's summary is waited for.
    from torchblame.importers import find_traces, read_group
    from torchblame.importers.slices import slices
    from torchblame.reading.engines import reduce_traces

    def read_again() -> Iterator[Linked]:
        for group in find_traces(paths):
            for process in read_group(group, None):
                if process.meta.role == "main":  # its workers follow it
                    wanted = rank in (None, process.meta.rank or 0)
                if wanted:
                    yield from (link(part, options) for part in slices(process))

    reduce_one = functools.partial(reduce, options=options)
    return merge(reduce_traces(paths, reduce_one, engine, rank), read_again)
