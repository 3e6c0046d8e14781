"""Joins the windows of one rank into a process with the tables of a recording."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from torchblame.errors import TorchblameError
from torchblame.importers.communication import collective_table, group_rows
from torchblame.importers.device import used_devices
from torchblame.importers.discovery import TraceGroup, find_traces, skipped_note
from torchblame.importers.frames import as_table
from torchblame.importers.operators import STEP, named, op_table, span_table, split_ranges
from torchblame.importers.own import read_own
from torchblame.importers.parsing.files import is_own
from torchblame.importers.parsing.numbers import natural
from torchblame.importers.parsing.source import Progress
from torchblame.importers.parsing.vocabulary import Vocabulary, plain_id
from torchblame.importers.stacks import StackBuilder
from torchblame.importers.steps import loop_thread, step_tables
from torchblame.importers.window import Window, read_window
from torchblame.store.credentials import masked_meta, masked_rows
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, OpKind
from torchblame.store.tables import Process, process_from_rows

_FUNCTION_LINES = (
    "function-lines",
    "A torch.profiler trace keeps only the first line of each function, so a location stands for "
    "the whole function. `torchblame run` gives exact lines.",
)


def read_traces(paths: Sequence[Path]) -> list[Process]:
    """Every process in the given trace files and folders."""
    return [process for group in find_traces(paths) for process in read_group(group)]


def read_group(
    group: TraceGroup, progress: Progress | None = None, cores: int = 1
) -> list[Process]:
    """One process, unless the files turn out not to be consecutive windows of the same one."""
    if all(map(is_own, group.files)):
        return [_masked(process) for process in read_own(group, progress)]
    return [_masked(process) for process in _read_kineto(group, progress, cores)]


def _masked(process: Process) -> Process:
    """A range's name can hold a URL, and an older export has source text and a command line."""
    tables = {name: masked_rows(name, table) for name, table in process.tables.items()}
    return Process(masked_meta(process.meta), tables)


def _read_kineto(group: TraceGroup, progress: Progress | None, cores: int) -> list[Process]:
    words, notes = Vocabulary(), list(group.notes)
    windows = []
    for path in group.files:
        try:
            windows.append(read_window(path, words, progress, cores))
        except TorchblameError as error:
            if len(group.files) == 1 or (not windows and path == group.files[-1]):
                raise
            notes.append(skipped_note([error]))
    runs: list[list[Window]] = []
    for window in sorted(windows, key=lambda window: window.epoch_start_ns):
        run = next((run for run in runs if _continues(run[-1], window)), None)
        if twin := next((run[-1] for run in runs if _repeats(run[-1], window)), None):
            message = f"Skipped {window.path.name}: it covers the same time as {twin.path.name}."
            notes.append(("trace-overlap", message))
        elif run is None:
            runs.append([window])
        else:
            run.append(window)
    return [_process(run, words, group, notes if run is runs[0] else []) for run in runs]


def _continues(last: Window, window: Window) -> bool:
    gap_ns = window.epoch_start_ns - last.epoch_end_ns
    return last.header.rank == window.header.rank and 0 <= gap_ns < 2**56


def _repeats(last: Window, window: Window) -> bool:
    """As when a trace lies beside its own gzipped copy."""
    middle_ns = (window.epoch_start_ns + window.epoch_end_ns) // 2
    return last.header.rank == window.header.rank and middle_ns < last.epoch_end_ns


def _process(
    windows: list[Window], words: Vocabulary, group: TraceGroup, notes: list[tuple[str, str]]
) -> Process:
    origin_ns = windows[0].epoch_start_ns
    events = _on_one_clock(windows, origin_ns)
    spans = [(w.epoch_start_ns - origin_ns, w.epoch_end_ns - origin_ns) for w in windows]

    stacks, calls = StackBuilder(), events.pop("python")
    traced = calls.height > 0
    samples, module_calls = stacks.from_calls(calls, words.functions)
    call_stacks = [] if traced else [stacks.from_call_stack(text) for text in words.call_stacks]
    del calls

    ops, ranges = split_ranges(events.pop("ops"), events.pop("annotations"), words)
    ops = op_table(ops, words, call_stacks)
    is_step = named(words, lambda text: text.str.contains(STEP))
    marks = ranges.filter(is_step)
    launches, kernels = events["launches"], events["kernels"]
    frames = {
        "ops": ops,
        "spans": span_table(ranges.filter(~is_step), words),
        "samples": samples,
        "module_calls": module_calls,
        "launches": launches,
        "kernels": kernels,
        "waits": events["waits"],
        "collectives": collective_table(events["collectives"], ranges, words),
        "allocs": events["allocs"].rename({"start_ns": "time_ns"}).with_columns(stack=NONE),
    }

    numbered = ops.select("thread", "kind", "seq").filter(pl.col("seq") != NONE)
    forward = numbered.filter(kind=int(OpKind.OPERATOR))
    thread = loop_thread(marks, forward if marks.is_empty() else ops, ops, launches, samples)
    notes = [*notes, *(note for window in windows for note in window.notes)]
    rows: dict[str, list[tuple[Any, ...]]] = {
        **stacks.rows(),
        "names": list(enumerate(words.names)),
        "ooms": [
            (*row, NONE, "out of memory")
            for row in events["ooms"].select("start_ns", "device", "bytes").rows()
        ],
        "threads": _thread_rows(words),
        "groups": group_rows(windows[0].header),
        **step_tables(marks, frames, spans, thread, words),
        "notes": [*notes, *([_FUNCTION_LINES] if stacks.has_function_lines else [])],
    }

    header, pid = windows[0].header, words.threads.pids.get(thread, "")
    meta = ProcessMeta(
        id=str(windows[0].path),
        recorder="kineto",
        whole_run=False,
        exact_lines=False,
        rank=group.rank if header.rank is None else header.rank,
        world_size=header.world_size,
        complete=all(window.complete for window in windows),
        lines="traced" if traced else "none",
        ledger="windows" if frames["allocs"].height else "none",
        shapes=bool((ops["shapes"] != NONE).any()),
        end_ns=spans[-1][1],
        epoch_offset_ns=origin_ns,
        host=header.host,
        pid=natural(pid, 10**9) or 0,
        devices=used_devices(frames, header, words),
    )
    process = process_from_rows(meta, rows)
    process.tables.update({table: as_table(table, frame) for table, frame in frames.items()})
    return process


def _on_one_clock(windows: list[Window], origin_ns: int) -> dict[str, pl.DataFrame]:
    """Takes the frames out of the windows, so that a large trace is never held twice."""

    def shifted(window: Window, kind: str) -> pl.DataFrame:
        start = pl.col("start_ns") - window.start_ns + (window.epoch_start_ns - origin_ns)
        return window.frames.pop(kind).with_columns(start)

    return {
        kind: pl.concat([shifted(window, kind) for window in windows], rechunk=False)
        for kind in list(windows[0].frames)
    }


def _thread_rows(words: Vocabulary) -> list[tuple[Any, ...]]:
    names = {
        thread: words.thread_names.get((plain_id(pid), plain_id(tid))) or f"thread {plain_id(tid)}"
        for (pid, tid), thread in words.threads.items()
    }
    return list(names.items())
