"""One process's memory on the host, tensors or not: its limit, its growth, and what leaks."""

import socket
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.held import held_readings, late_change
from torchblame.analysis.memory.keepers import NO_KEEPER, alike, latest_growth, only_keeper
from torchblame.analysis.memory.ledger import PLACE
from torchblame.analysis.memory.results import HOST_LEAKS, DeviceMemory, HostMemory, WorkerCopy
from torchblame.analysis.model.intervals import Ints
from torchblame.analysis.model.stages import Outline
from torchblame.store.schema.memory import Growth

_LEAST_BYTES = 8 * 2**10  # a step
_LEAST_RISE_BYTES = 2 * 2**20
# With no line to bear it out, growth must be far beyond what an allocator or the recorder adds.
_LEAST_UNEXPLAINED_BYTES, _LEAST_UNEXPLAINED_RISE_BYTES = 64 * 2**10, 64 * 2**20
_FEWEST_UNEXPLAINED_STEPS = 100  # malloc takes dozens to settle around large temporaries
_MOST_OVER_GROWTH = 1.25  # a leak's bytes, against the process's
_FEWEST_READINGS = 4
_NEAR_SHARE = 0.15  # of the limit is left
_SILENT_NS, _SILENT_SHARE = 60 * 10**9, 0.03  # of the run: a live process would have written
_KINDS = {Growth.PYTHON_OBJECTS: "python", Growth.NUMPY_ARRAYS: "numpy"}


def analyse_host(process: Outline, cpu: DeviceMemory | None) -> HostMemory | None:
    readings = process.table("host_memory").sort("time_ns")
    floors = process.table("memory_floors").sort("time_ns")
    if readings.is_empty():
        return None
    limit, available, limit_of = readings.select("limit_bytes", "available_bytes", "limit_of").row(
        -1
    )
    steps = process.steps.filter(stage=process.stage)
    numbers = np.r_[0, ints(steps, "step") + 1]
    done = numbers[np.searchsorted(ints(steps, "end_ns"), ints(floors, "time_ns"), "right")]
    held = held_readings(process, steps)
    # A list that refills what it has freed sets no new high.
    sizes = ints(held, "held_bytes")
    kept = min(steady_slope(ints(held, "step"), s) for s in (sizes, np.maximum.accumulate(sizes)))
    # The resident size stands still for as long as a leak fills malloc's free room.
    resident = steady_slope(done, ints(floors, "own_bytes"))
    growth, rising, size = (
        (resident, floors, "own_bytes") if resident else (kept, held, "held_bytes")
    )
    leaks = pl.DataFrame(schema=HOST_LEAKS)
    if growth:
        in_tensors = _tensor_growth(cpu)
        free = max(growth - max(kept, late_change(held)), 0)
        found = _leaks(process, growth - in_tensors, free, int(done[-1]))
        leaks = pl.DataFrame(list(found), HOST_LEAKS, orient="row")
        too_soon = in_tensors < growth / 2 and done[-1] < _FEWEST_UNEXPLAINED_STEPS
        if leaks.is_empty() and (too_soon or not resident):
            growth = 0
    rate = (steady_slope(ints(rising, "time_ns"), ints(rising, size)) if growth else 0) + (
        steady_slope(ints(readings, "time_ns"), ints(readings, "workers_bytes"))
    )
    return HostMemory(
        rank=process.meta.rank or 0,
        curve=_curve(process, readings, floors),
        limit_bytes=limit,
        limit_of=limit_of,
        available_bytes=available,
        growth_bytes=round(growth) if len(done) >= _FEWEST_READINGS else None,
        runs_out_ms=available / rate / 1e6 if rate else None,
        killed=available < _NEAR_SHARE * limit and _has_vanished(process, readings["time_ns"][-1]),
        leaks=leaks.sort("growth_bytes", descending=True, maintain_order=True),
        worker_copy=_worker_copy(process),
    )


def _curve(process: Outline, readings: pl.DataFrame, floors: pl.DataFrame) -> pl.DataFrame:
    """Workers' pages are seldom counted, but a worker that copies counts its own more often."""
    latest: dict[int, int] = {}
    copied = []
    copies = process.table("worker_copies").sort("time_ns")
    for time_ns, worker, size in copies.select("time_ns", "worker", "bytes").iter_rows():
        latest[worker] = size
        copied.append((time_ns, sum(latest.values())))
    totals = pl.DataFrame(copied, dict.fromkeys(["time_ns", "copied"], pl.Int64), orient="row")
    curve = pl.concat([readings, floors, totals], how="diagonal")
    return curve.sort("time_ns", maintain_order=True).select(
        pl.col("own_bytes").forward_fill().backward_fill(),
        pl.max_horizontal(pl.col("workers_bytes").forward_fill().fill_null(0), "copied"),
        time_ms=(pl.col("time_ns") - process.meta.start_ns) / 1e6,
    )


def steady_slope(x: Ints, sizes: Ints) -> float:
    """The rise for each unit of `x`; 0 unless it covers half of the run and lasts to the end.

    It is that of the floor which memory never returns below, so a list cleared each epoch has none.
    An allocator that once gives memory back flattens an eighth of the run or two.
    """
    if len(x) < _FEWEST_READINGS or x[-1] == x[0]:
        return 0
    floor = np.minimum.accumulate(sizes[::-1])[::-1]
    eighths = np.linspace(x[0], x[-1], 9)[2:]
    rises = np.diff(np.interp(eighths, x, floor))
    usual = float(np.sort(rises)[-3])  # which no jump or two can set
    rising = rises >= usual / 2
    if 4 * usual < _LEAST_RISE_BYTES or rising.sum() < 4 or rises[-1] < usual / 3:
        return 0
    if not rising[0] and sizes[x <= eighths[3]].max() >= sizes[-1] - usual:
        return 0  # a second epoch, which only refills what the first has freed
    return float(np.median(rises[rising]) / (eighths[1] - eighths[0]))


def _tensor_growth(cpu: DeviceMemory | None) -> float:
    if cpu is None:
        return 0
    levels = cpu.run_curve.drop_nulls("live_bytes")
    counted = steady_slope(ints(levels, "step"), ints(levels, "live_bytes"))
    return max(counted, int(cpu.leaks["growth_bytes"].sum()) + int(cpu.cycles["step_bytes"].sum()))


def _leaks(
    process: Outline, growth: float, free: float, steps: int
) -> Iterator[tuple[object, ...]]:
    """Rows of `HOST_LEAKS`. `growth` is the process's each step, less that of its tensors.

    `free` is the part of it that is room in malloc's heap, which no line keeps.
    """
    probed = latest_growth(process)
    containers = probed.filter(kind=Growth.CONTAINER).with_columns(
        pl.col("bytes") - pl.col("tensor_bytes")
    )
    containers = containers.filter(pl.col("bytes") >= _LEAST_BYTES)
    made = (
        probed.filter(pl.col("kind").is_in(list(_KINDS)))
        .group_by(PLACE, maintain_order=True)
        .agg(pl.sum("bytes"), pl.col("kind").sort_by("bytes").last())
        .filter(pl.col("bytes") >= _LEAST_BYTES)
    )
    found: list[tuple[int, tuple[object, ...]]] = []
    for *place, size, kind in made.iter_rows():
        keeper = only_keeper(containers.filter(alike(pl.col("bytes"), size) | (made.height == 1)))
        found.append((size, (_KINDS[kind], *place, *keeper)))
    for row in () if found else containers.to_dicts():
        place = [row[key] for key in PLACE]
        found.append((row["bytes"], ("container", *place, row["variable"], *place[:2])))
    # A full buffer's new items outlive a probe too, but then the process doesn't grow by them.
    for size, described in sorted(found, key=lambda leak: -leak[0]):
        if size <= _MOST_OVER_GROWTH * (growth - free):
            growth -= size
            yield *described, size

    graphs = probed.filter(kind=Growth.GRAPH)
    if graphs.height and growth >= _LEAST_BYTES / 2:
        for row in graphs.to_dicts():
            place = [row[key] for key in PLACE]
            yield "graph", *place, row["variable"], *place[:2], round(growth / graphs.height)
    elif (
        not found
        and steps >= _FEWEST_UNEXPLAINED_STEPS
        and growth >= max(_LEAST_UNEXPLAINED_BYTES, _LEAST_UNEXPLAINED_RISE_BYTES / steps)
    ):
        yield (
            "fragments" if free > growth / 2 else "unknown",
            None,
            None,
            None,
            *NO_KEEPER,
            round(growth),
        )


def _has_vanished(process: Outline, last_ns: int) -> bool:
    meta = process.meta
    if meta.complete:
        return False
    if meta.host == socket.gethostname() and not Path(f"/proc/{meta.pid}").exists():
        return True
    silent_ns = time.time_ns() - last_ns - meta.epoch_offset_ns
    return silent_ns > max(_SILENT_NS, _SILENT_SHARE * (last_ns - meta.start_ns))


def _worker_copy(process: Outline) -> WorkerCopy | None:
    rows = process.with_lines(process.table("worker_copies").sort("bytes"))
    if rows.is_empty():
        return None
    known = rows.drop_nulls("file")
    place = (known if known.height else rows).select(PLACE).row(-1)
    return WorkerCopy(rows["bytes"][-1], rows["worker"].n_unique(), *place)
