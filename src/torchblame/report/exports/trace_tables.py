"""The part of a process that a Chrome trace holds as metadata, for our importer alone.

With it, a trace reads back with its exact lines, modules and Python time.
"""

from collections.abc import Iterator

import msgspec
import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import look_up
from torchblame.analysis.model.stages import Linked
from torchblame.analysis.time.weighing import stated_weights
from torchblame.report.exports.naming import script_name
from torchblame.report.exports.trace_json import event
from torchblame.store.schema import TABLES
from torchblame.store.source import EARLIEST_NS

_WHOLE = (
    "names",
    "sources",
    "frames",
    "modules",
    "stacks",
    "threads",
    "notes",
    "graph_lines",
    "groups",
)
_PARTIAL_MEMORY = (
    "memory-partial",
    "this trace lacks what was allocated before its steps, so the true peak may be higher. "
    "The recording that it was exported from has all of it.",
)
_ROWS_AN_EVENT = {"sources": 1, "names": 200}


def in_windows(linked: Linked, rows: pl.DataFrame) -> pl.DataFrame:
    """The rows whose instant, or some of whose interval, is in the reported time."""
    start = ints(rows, "start_ns" if "start_ns" in rows.columns else "time_ns")
    end = start + ints(rows, "dur_ns") if "dur_ns" in rows.columns else start
    following = np.searchsorted(ints(linked.windows, "end_ns"), start, "right")
    starts = np.r_[ints(linked.windows, "start_ns"), np.iinfo(np.int64).max]
    return rows.filter(starts[following] <= end)


def table_events(linked: Linked, pids: list[int], shift_ns: int) -> Iterator[bytes]:
    """`pids` are the host's and then its devices'. `shift_ns` was added to the events' times."""

    def note(**content: object) -> bytes:
        return event(ph="M", name="torchblame", pid=pids[0], tid=0, args={"torchblame": content})

    ledger = "none" if linked.meta.ledger == "none" else "windows"
    meta = msgspec.structs.replace(
        linked.meta,
        recorder="kineto",
        whole_run=False,
        ledger=ledger,
        argv=script_name(linked.meta),
    )
    yield note(meta=meta, pids=pids, shift_ns=shift_ns)
    timed = (
        "samples",
        "spans",
        "module_calls",
        "compiles",
        "ooms",
        "launch_sites",
        "waits",
        "collectives",
    )
    tables = {name: in_windows(linked, linked.table(name)) for name in timed}
    if linked.start_ns == EARLIEST_NS:
        if linked.meta.ledger == "whole" and linked.meta.role == "main":
            yield note(table="notes", rows=[_PARTIAL_MEMORY])
        steps = _steps(linked)
        tables = {name: linked.table(name) for name in _WHOLE} | tables | {"steps": steps}
        for name in ("step_memory", "step_cpu", "speed_probes"):
            ends = steps["end_ns"].implode()
            tables[name] = linked.table(name).filter(pl.col("time_ns").is_in(ends))
        if linked.meta.role == "main":
            tables |= {"step_weights": stated_weights(linked), "step_device": _pace(linked, steps)}
    tables["storages"] = _censuses(linked)
    for name, table in tables.items():
        for part in table.iter_slices(_ROWS_AN_EVENT.get(name, 2_000)):
            yield note(table=name, rows=part.rows())


def _steps(linked: Linked) -> pl.DataFrame:
    """A trace's steps are its `ProfilerStep` ranges."""
    if not linked.meta.whole_run or linked.meta.role == "worker":
        return linked.table("steps")
    steps = linked.steps.filter("recorded")
    steps = steps.with_columns(found_by=pl.lit("trace"), open_start=0, warmup=0)
    return steps.with_columns(pl.col(pl.Boolean).cast(pl.Int8)).select(list(TABLES["steps"]))


def _pace(linked: Linked, steps: pl.DataFrame) -> pl.DataFrame:
    """The marks of these steps, and of the step before each, whose work it waits behind."""
    marks = linked.table("step_device")
    times = np.unique(ints(marks, "time_ns"))
    before = look_up(times, times, ints(steps, "start_ns"))
    wanted = pl.Series(np.r_[before, ints(steps, "end_ns")])
    return marks.filter(pl.col("time_ns").is_in(wanted.implode()))


def _censuses(linked: Linked) -> pl.DataFrame:
    """Those taken in the windows, and the last one before them."""
    first, last = linked.windows.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    time = pl.col("time_ns")
    since = time.filter(time <= (first or 0)).max().fill_null(first or 0)
    return linked.table("storages").filter(time.is_between(since, last or 0))
