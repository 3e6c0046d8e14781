"""Opens a process: finds its steps, and links its events a window at a time."""

import gc
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import polars as pl

from torchblame import progress
from torchblame.analysis.link.carried import CallPaths, Forwards
from torchblame.analysis.link.compiled import Shares
from torchblame.analysis.link.cuts import find_cuts, fits_one_window
from torchblame.analysis.link.events import Events, ints, names_by_id
from torchblame.analysis.link.step_sample import with_even_sample
from torchblame.analysis.link.steps import choose_steps
from torchblame.analysis.link.window import WindowReader
from torchblame.analysis.link.window_linker import WindowLinker
from torchblame.analysis.model.stacks import Stacks
from torchblame.analysis.model.stages import Carried, Linked, Notice, Options, Outline
from torchblame.store.schema import NONE, SpanKind
from torchblame.store.source import EARLIEST_NS, LATEST_NS, InMemory, Source, whole_table
from torchblame.store.tables import Process

_MAIN_THREAD = "MainThread"
_EVERYTHING = EARLIEST_NS, LATEST_NS


def open_process(
    source: Source | Process,
    options: Options | None = None,
    workers: Sequence[Source | Process] = (),
) -> Outline:
    source = InMemory(source) if isinstance(source, Process) else source
    return _Opened(source, options or Options()).outline(workers)


def link(source: Source | Process, options: Options | None = None) -> Linked:
    """All of a process as one window, whatever its size."""
    return open_process(source, options).linker.between(*_EVERYTHING)


class _Opened:
    """The `Linker` of one process."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._process = with_even_sample(source.outline, options.step)
        self._reader = WindowReader(source)
        self._paths = CallPaths(Stacks(self._process, options.include))
        self._shares = Shares()
        self._forwards = Forwards()
        self._fits = fits_one_window(source)
        self._waiting: tuple[Process, Events] | None = None
        self._ahead: dict[tuple[int, int], Future[tuple[Process, Events]]] = {}
        self._steps = choose_steps(self._process, self, options)
        cuts = find_cuts(source, ints(self._steps.rows, "start_ns"))
        self._edges = [EARLIEST_NS, *cuts, LATEST_NS]

    def outline(self, workers: Sequence[Source | Process]) -> Outline:
        process, steps = self._process, self._steps
        notes = pl.DataFrame(process.tables["notes"]).unique(maintain_order=True)
        spans = pl.DataFrame(process.tables["spans"])
        apart = spans.filter(pl.col("kind").is_in([SpanKind.COMPILE, SpanKind.OWN]))["start_ns"]
        self._outline = Outline(
            process=process,
            stage=steps.stage,
            loop_thread=steps.loop_thread,
            threads=self._thread_labels(),
            names=names_by_id(pl.DataFrame(process.tables["names"])),
            modules=_modules(process),
            steps=steps.rows,
            windows=steps.windows,
            first_op_ns=min([self._source.extent("ops").first_ns, *apart.bottom_k(1)]),
            warnings=[*map(Notice._make, notes.iter_rows()), *steps.warnings],
            stack_table=self._paths.table,
            shares=self._shares.table,
            linker=self,
            workers=lambda: (open_process(worker, self._options) for worker in workers),
        )
        return self._outline

    def windows(self) -> Iterator[Linked]:
        carried = Carried()
        self._forwards, self._paths.blame_moved = Forwards(), False
        times = [*pairwise(self._edges)]
        following = dict(pairwise(times))
        # Unpacking and sorting a window seldom hold the GIL, so they overlap the one before it.
        with ThreadPoolExecutor(1) as beside:
            for start_ns, end_ns in progress.each(times):
                if start_ns != EARLIEST_NS:
                    gc.collect()  # the previous window's caches refer to each other
                if later := following.get((start_ns, end_ns)):
                    self._ahead[later] = beside.submit(self._read, *later)
                yield self._link(start_ns, end_ns, carried, leaves_forwards=end_ns != LATEST_NS)
        self._paths.settled = True

    def between(self, start_ns: int, end_ns: int) -> Linked:
        return self._link(start_ns, end_ns, Carried(), leaves_forwards=False)

    def around(self, start_ns: int, end_ns: int) -> Linked:
        edges = self._edges
        first = max(bisect_right(edges, start_ns) - 1, 0)
        last = min(max(bisect_left(edges, end_ns), first + 1), len(edges) - 1)
        return self.between(edges[first], edges[last])

    @property
    def blame_moved(self) -> bool:
        return self._paths.blame_moved

    def _link(self, start_ns: int, end_ns: int, carried: Carried, leaves_forwards: bool) -> Linked:
        waiting, self._waiting = self._waiting, None
        if (start_ns, end_ns) in self._ahead:
            waiting = self._ahead.pop((start_ns, end_ns)).result()
        elif waiting is None or (start_ns, end_ns) != _EVERYTHING:
            waiting = self._read(start_ns, end_ns)
        process, events = waiting
        steps = self._steps.within(start_ns, end_ns)
        linker = WindowLinker(process, events, steps, self._shares, self._forwards.claims)
        self._paths.see(events, steps, end_ns)
        for thread in events.axis.threads.tolist():
            self._outline.threads.setdefault(thread, f"thread {thread}")
        linked = linker.linked(self._outline, start_ns, end_ns, carried)
        if leaves_forwards:
            self._forwards.add(*linker.forwards(linked))
        return linked

    def _read(self, start_ns: int, end_ns: int) -> tuple[Process, Events]:
        process = self._reader.read(start_ns, end_ns)
        return process, Events(process, self._paths.stacks)

    # `ReadEvents`, for finding the steps. A small process is read once, for that and for linking.

    def all_events(self) -> Events:
        waiting = self._waiting or self._read(*_EVERYTHING)
        self._waiting = waiting if self._fits else None
        return waiting[1]

    def module_calls(self) -> Events:
        if self._fits:
            return self.all_events()
        tables = self._process.tables | {"module_calls": whole_table(self._source, "module_calls")}
        return Events(Process(self._process.meta, tables), self._paths.stacks)

    def parts(self, start_ns: int, end_ns: int) -> Iterator[tuple[Events, int, int]]:
        if self._fits:
            yield self.all_events(), start_ns, end_ns
            return
        starts = np.sort(ints(pl.DataFrame(self._process.tables["steps"]), "start_ns"))
        cuts = [cut for cut in find_cuts(self._source, starts) if start_ns < cut < end_ns]
        for first, last in pairwise([start_ns, *cuts, end_ns]):
            yield self._read(first, last)[1], first, last

    def _thread_labels(self) -> dict[int, str]:
        named = dict(pl.DataFrame(self._process.tables["threads"]).iter_rows())
        labels = {thread: name or f"thread {thread}" for thread, name in named.items()}
        loop = self._steps.loop_thread
        # A trace names threads by their ids, which differ from rank to rank.
        if not self._process.meta.whole_run or not named.get(loop):
            labels[loop] = _MAIN_THREAD
        return labels


def _modules(process: Process) -> pl.DataFrame:
    stored = pl.DataFrame(process.tables["modules"]).unique("id", keep="last")
    ids = pl.DataFrame({"id": np.arange(ints(stored, "id").max(initial=NONE) + 1, dtype=np.int32)})
    return ids.join(stored, on="id", how="left", maintain_order="left").drop("id")
