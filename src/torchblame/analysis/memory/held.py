"""What a process holds on the host, without the free room in malloc's heap.

A resident size also rises as that heap fragments, which a full buffer of tensors is apt to cause.
"""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.stages import Outline
from torchblame.store.schema import NONE

_FEWEST_READINGS = 4
_LEAST_COVERED = 0.75  # of the steps


def held_readings(process: Outline, steps: pl.DataFrame) -> pl.DataFrame:
    """`time_ns`, `held_bytes` and the `step` before. No rows unless they cover the run."""
    floors = process.table("memory_floors").filter(pl.col("held_bytes") != NONE).sort("time_ns")
    row = np.searchsorted(ints(steps, "end_ns"), ints(floors, "time_ns"), "right") - 1
    readings = floors.filter(row >= 0).select(
        "time_ns", "held_bytes", step=steps["step"].gather(row[row >= 0])
    )
    readings = readings.unique("step", keep="first", maintain_order=True)
    covers = (
        readings.height >= _FEWEST_READINGS
        and readings["step"][-1] >= _LEAST_COVERED * steps["step"][-1]
    )
    return readings if covers else readings.clear()


def late_change(readings: pl.DataFrame, explained: float = 0) -> float:
    """How far it usually moves in a step of the last third, up or down, beyond `explained`.

    That bounds what else may be piling up. The recorder's own buffers make a few jumps, and a list
    that is cleared now and then makes the bound a loose one.
    """
    if readings.is_empty():
        return np.inf
    step, held = ints(readings, "step"), ints(readings, "held_bytes")
    late = step[1:] >= min(step[-1] * 2 / 3, step[-3])
    return float(np.median(abs(np.diff(held) / np.diff(step) - explained)[late]))
