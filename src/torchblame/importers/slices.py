"""Cuts a long trace into stretches of time, so that analysing it needs bounded memory.

Each slice is a process with the same identity and clock, and their sums are the whole trace's.
"""

import gc
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa

from torchblame.importers.rows import as_table
from torchblame.store.schema import NONE, OpKind
from torchblame.store.tables import Process, arrow_schema

# Analysis takes about 300 bytes a row.
SLICE_ROWS = 500_000
_PROBES = 20_000

_TIMED = dict.fromkeys(("ops", "samples", "kernels"), "start_ns") | {"allocs": "time_ns"}
_START, _END = pl.col("start_ns"), pl.col("start_ns") + pl.col("dur_ns")


def slices(process: Process) -> Iterator[Process]:
    """The process itself, unless it is an imported trace and large."""
    rows = sum(process.tables[table].num_rows for table in _TIMED)
    if process.meta.whole_run or rows < 2 * SLICE_ROWS:
        yield process
        return
    frames = {name: _frame(table) for name, table in process.tables.items()}
    launched = _launch_times(frames["kernels"], frames["launches"])
    for start, end in pairwise([-(2**62), *_cuts(frames, rows), 2**62]):
        inside = _START.is_between(start, end, closed="left")
        happens = pl.col("time_ns").is_between(start, end, closed="left")
        kernels = _kernels(frames["kernels"], launched, start, end)
        needed = pl.col("correlation").is_in(kernels["correlation"].implode())
        cut = {
            "ops": frames["ops"].filter(inside),
            "spans": frames["spans"].filter(inside | (start > _START) & (start < _END)),
            "samples": _clipped(frames["samples"], start, end),
            "launches": frames["launches"].filter(inside | needed),
            "kernels": kernels,
            **{name: frames[name].filter(happens) for name in ("allocs", "module_calls")},
        }
        tables = {name: as_table(name, rows.rechunk()) for name, rows in cut.items()}
        tables["steps"] = _with_text("steps", _steps(frames["steps"], start, end))
        tables["ooms"] = _with_text("ooms", frames["ooms"].filter(happens))
        del cut, kernels
        yield Process(process.meta, process.tables | tables)
        gc.collect()  # a linked process refers to itself, and holds a slice's worth of arrays


def _frame(table: pa.Table) -> pl.DataFrame:
    frame = pl.from_arrow(table, rechunk=False)
    assert isinstance(frame, pl.DataFrame)
    return frame


def _with_text(name: str, rows: pl.DataFrame) -> pa.Table:
    return rows.to_arrow().cast(arrow_schema(name))


def _cuts(frames: dict[str, pl.DataFrame], rows: int) -> list[int]:
    """Between steps, never inside an operator, and never between a forward and its backward."""
    stride = rows // _PROBES + 1
    probes = [frames[table][time].gather_every(stride) for table, time in _TIMED.items()]
    times = np.sort(pl.concat(probes).to_numpy())
    step_starts = frames["steps"].filter(found_by="trace")["start_ns"].sort().to_numpy()
    candidates = step_starts[1:] if len(step_starts) else np.unique(times)[1:]

    straddled = np.zeros(len(candidates) + 1, np.int64)
    for intervals in _unbreakable(frames):
        first = np.searchsorted(candidates, intervals["start_ns"].to_numpy(), "right")
        last = np.maximum(first, np.searchsorted(candidates, intervals["end_ns"].to_numpy()))
        straddled += np.bincount(first, minlength=len(straddled))
        straddled -= np.bincount(last, minlength=len(straddled))
    safe = candidates[np.cumsum(straddled)[:-1] == 0]

    wanted = times[:: max(SLICE_ROWS // stride, 1)][1:]
    following = np.unique(np.searchsorted(safe, wanted))
    cuts: list[int] = safe[following[following < len(safe)]].tolist()
    return cuts


def _unbreakable(frames: dict[str, pl.DataFrame]) -> Iterator[pl.DataFrame]:
    for table in ("ops", "launches"):
        for part in frames[table].iter_slices(SLICE_ROWS):
            yield part.select(_START, end_ns=_END)
    numbered = frames["ops"].select("seq", "kind", "start_ns").filter(pl.col("seq") != NONE)
    nodes = numbered.filter(kind=int(OpKind.BACKWARD_NODE)).select("seq", end_ns=_START + 1)
    makers = numbered.filter(kind=int(OpKind.OPERATOR)).group_by("seq").agg(_START.max())
    yield nodes.join(makers, on="seq")


def _launch_times(kernels: pl.DataFrame, launches: pl.DataFrame) -> pl.Series:
    """A kernel belongs to the slice that launched it, or without a launch, that it starts in."""
    known = launches.select("correlation", launch_ns=_START).filter(pl.col("correlation") != NONE)
    if known.is_empty():
        return kernels["start_ns"]
    ids, wanted = known["correlation"].to_numpy(), kernels["correlation"].to_numpy()
    order = np.argsort(ids, kind="stable")
    rows = order[np.searchsorted(ids, wanted, sorter=order).clip(max=len(ids) - 1)]
    times = known["launch_ns"].to_numpy()[rows]
    return pl.Series(np.where(ids[rows] == wanted, times, kernels["start_ns"].to_numpy()))


def _kernels(kernels: pl.DataFrame, launched: pl.Series, start: int, end: int) -> pl.DataFrame:
    """The slice's own, and for its gaps and overlaps, those that run beside them or next."""
    own = launched.is_between(start, end, closed="left")
    first = _START.filter(own).min().clip(upper_bound=start).fill_null(start)
    next_launched = _START.filter(launched >= end).min()
    last = pl.max_horizontal(_END.filter(own).max(), next_launched, end)
    first, last = kernels.select(first=first, last=last).row(0)
    return kernels.filter((first <= _END) & (last >= _START))


def _clipped(rows: pl.DataFrame, start: int, end: int) -> pl.DataFrame:
    first, last = _START.clip(start, end), _END.clip(start, end)
    return rows.filter(end > _START, start < _END).with_columns(first, dur_ns=last - first)


def _steps(steps: pl.DataFrame, start: int, end: int) -> pl.DataFrame:
    """Only a stretch with no `ProfilerStep` is ever divided."""
    steps = steps.filter(end > _START, (start <= _START) | (pl.col("end_ns") > start))
    return steps.with_columns(pl.col("start_ns", "end_ns").clip(start, end))
