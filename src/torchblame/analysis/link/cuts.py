"""Chooses where to cut a process into windows, so that each takes bounded memory to link."""

import numpy as np
import polars as pl

from torchblame.analysis.link.window import rows_between
from torchblame.analysis.model.intervals import Ints
from torchblame.store.source import EVENT_TABLES, Source

# Linking takes about 400 bytes a row, and a fixed time that many small windows would add up.
WINDOW_ROWS = 400_000
_PROBES_A_WINDOW = 1000


def fits_one_window(source: Source) -> bool:
    return sum(source.extent(table).rows for table in EVENT_TABLES) <= 1.5 * WINDOW_ROWS


def find_cuts(source: Source, step_starts: Ints) -> list[int]:
    """Between steps, unless a step is too large for a window; then between its operators."""
    if fits_one_window(source):
        return []
    every = max(WINDOW_ROWS // _PROBES_A_WINDOW, 1)
    times = np.sort(np.concatenate([source.probes(table, every) for table in EVENT_TABLES]))
    before = np.searchsorted(times, step_starts)
    size, done = WINDOW_ROWS // every, 0
    cuts: list[int] = []
    while len(times) - done > 1.5 * size:
        first, last = np.searchsorted(before, [done, min(done + 2 * size, len(times) - 1)], "right")
        if first < last:
            cut = int(step_starts[first + np.abs(before[first:last] - done - size).argmin()])
        elif len(times) - done > 2 * size:
            cut = _outside_operators(source, int(times[done + size]) + 1)
        else:
            break
        cuts.append(cut)
        done = int(np.searchsorted(times, cut))
    return cuts


def _outside_operators(source: Source, time_ns: int) -> int:
    """The end of those that run then. Another thread may well be in its next one by that time."""
    running = rows_between(source, "ops", time_ns, time_ns).filter(pl.col("start_ns") < time_ns)
    return max([time_ns, *(running["start_ns"] + running["dur_ns"])])
