"""A step as *moments* and the *edges* between them.

A moment comes as soon as every edge into it has been crossed, and crossing takes as long as the
edge's work. Waiting is not work: it is what the edges leave. The step repeats for ever, and an edge
with `laps` starts that many steps before the one in which it ends.
"""

from dataclasses import dataclass
from enum import IntEnum

import polars as pl


class Lane(IntEnum):
    """Where work is done."""

    LOOP = 0  # with autograd's threads, which work only while the loop stands still for them
    THREAD = 1  # another thread, which the loop waits for
    WORKER = 2
    DEVICE = 3
    COMM = 4
    QUEUE = 5  # the loop's wait for its workers, which stays as work only if they weren't recorded
    SYNC = 6  # no work, but the mark of an edge on which the host waits for a device

    @classmethod
    def names(cls) -> dict[int, str]:
        return {int(lane): lane.name.lower() for lane in cls}


# What work is. `op` and `kernel` are names' ids, and the rest but `lane` are blame columns.
ACTIVITY = ("lane", "owner", "stack", "kind", "phase", "op", "kernel")
# As a `stack`: gaps too short to be sampled, which only the whole process can share among lines.
SHORT_GAPS = -2


@dataclass
class StepGraph:
    """One step of one process, or the part of it that one window holds."""

    step: int
    weight: float  # how many steps it stands for
    share: float  # of its step
    measured_ns: int
    moments: pl.DataFrame  # time_ns, lane, and track: the thread or the stream
    edges: pl.DataFrame  # source, target, laps
    # edge, ns, calls, and the `ACTIVITY` columns, or once gathered their number, `activity`.
    work: pl.DataFrame
    # channel, name, start_ns, end_ns, the moments when this rank is `ready` and when data `begins`
    # to pass, and the `edge` on which it passes.
    collectives: pl.DataFrame
