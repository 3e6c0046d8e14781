"""Reads a recording or traces into a `Run`."""

import functools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torchblame import progress
from torchblame.analysis.link.linker import open_process
from torchblame.analysis.merge import merge
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import Notice, Options, Outline
from torchblame.analysis.reduce import reduce
from torchblame.analysis.roofline.peaks import GivenPeak
from torchblame.analysis.stalls.detection import find_stall
from torchblame.errors import TorchblameError
from torchblame.reading.finding import (
    folders_at,
    group_families,
    newest,
    other_runs,
    select_families,
)
from torchblame.reading.live import live_processes
from torchblame.store.reader import Stored
from torchblame.store.tables import Process

PathLike = str | os.PathLike[str]
Engine = Literal["serial", "process", "ray"]


def load(
    path: PathLike | Iterable[PathLike] | None = None,
    *,
    include: str | Iterable[str] = (),
    rank: int | None = None,
    stage: str | None = None,
    run: int | None = None,
    peak_tflops: float | Mapping[str, float] | None = None,
    peak_bandwidth: float | None = None,
) -> Run:
    """Read a recording, a torch.profiler trace, a folder of traces, or several of one kind.

    With no `path`, it is the newest recording. `include` names installed packages whose lines
    count as your own, `rank` picks one rank, `stage` the steps to report, and `run` one of a
    folder's runs, counted from 1, in place of the newest. `peak_tflops`, for every dtype or by
    dtype, and `peak_bandwidth`, in GB/s, are the processor's peaks for the roofline.
    """
    peak = GivenPeak.checked(peak_tflops, peak_bandwidth)
    given = [path] if isinstance(path, str | os.PathLike) else path or []
    packages = (include,) if isinstance(include, str) else tuple(include)
    loaded = read_run([Path(one) for one in given], Options(packages, stage), rank, run=run)
    loaded.roofline = loaded.roofline and loaded.roofline.with_peak(peak)
    loaded.as_html = _inline_html
    return loaded


def _inline_html(run: Run) -> str:
    from torchblame.report.html import inline_html

    return inline_html(run)


@progress.shown("reading")
def read_run(
    paths: Sequence[Path],
    options: Options,
    rank: int | None = None,
    engine: Engine = "serial",
    run_id: str | None = None,
    process: str | None = None,
    run: int | None = None,
) -> Run:
    """`load` for the command line.

    `run_id` picks the run that this launch was part of. `process` keeps only the main process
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
        if run not in (None, 1):
            raise TorchblameError("no-such-run", "traces hold one run. Leave out --run.")
        return _read_traces(traces, options, rank, engine)
    folders = {folder.resolve() for folders in found.values() for folder in folders}
    everyone = group_families(sorted(folders))
    families = select_families(everyone, rank, run_id, process, run)
    reduced = [
        reduce(Stored(family.folder), [*map(Stored, family.workers)], options)
        for family in progress.each(families)
    ]
    if process is not None:
        reduced[0].meta.complete = True
    elif others := other_runs(everyone, families):
        for one in reduced:
            one.warnings.insert(0, Notice("other-runs", others))

    def read_again() -> Iterator[Outline]:
        reported = {meta.id for meta in merged.metas}
        for family in progress.each([one for one in families if one.meta.id in reported]):
            for folder in progress.each([family.folder, *family.workers]):
                yield open_process(Stored(folder), replace(options, stage=merged.stage))

    # Even for one rank's report, a stall is judged from all. Heartbeats are read last, to be fresh.
    whole = select_families(everyone, None, run_id, process, run) if rank is not None else families
    live = [] if process else live_processes(whole)
    merged = merge(reduced, read_again, functools.partial(find_stall, live, time.time_ns()))
    return merged


def read_family(paths: Sequence[Path], process: str) -> list[Stored]:
    """The main process with that id, then its workers, as they are stored."""
    folders = {folder.resolve() for path in paths for folder in folders_at(path)}
    family = select_families(group_families(sorted(folders)), None, None, process)[0]
    return [Stored(folder) for folder in (family.folder, *family.workers)]


def _read_traces(paths: list[Path], options: Options, rank: int | None, engine: Engine) -> Run:
    # The importers take a while to load, and a recording's summary is waited for.
    from torchblame.importers.discovery import find_traces
    from torchblame.importers.kineto import read_group
    from torchblame.reading.engines import reduce_traces

    def read_again() -> Iterator[Outline]:
        for group in progress.each(find_traces(paths)):
            with progress.part(0, 0.5):
                processes = read_group(group, progress.counter(group.size))
            with progress.part(0.5, 1):
                yield from opened(processes)

    def opened(processes: list[Process]) -> Iterator[Outline]:
        for process in progress.each(processes):
            if process.meta.role == "main":  # its workers follow it
                wanted = rank in (None, process.meta.rank or 0)
            if wanted:
                yield open_process(process, options)

    reduce_one = functools.partial(reduce, options=options)
    return merge(reduce_traces(paths, reduce_one, engine, rank), read_again)
