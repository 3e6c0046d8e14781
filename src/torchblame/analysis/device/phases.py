"""A step's phases at the device's pace: waiting for the device goes to the work waited for."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from torchblame.analysis.device.coverage import covered, intersection, union_of
from torchblame.analysis.device.waits import HOST_BOUND_SHARE
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Intervals, Ints, at, union
from torchblame.analysis.model.stages import PHASES, Linked, Phase
from torchblame.store.schema import NONE

Shares = NDArray[np.float64]  # a row for each window, and a column for each phase


def paced_phases(
    linked: Linked,
    windows: pl.DataFrame,
    kernels: pl.DataFrame,
    blocked: pl.DataFrame,
    starved: Intervals,
) -> pl.DataFrame:
    """`Reduced.step_phases`, adding up to each step's time from `begin_ns` to `finish_ns`.

    `windows` are `linked.windows` with their pace, and `blocked` the calls that can hold the host
    up. The host's own work keeps its phases; where the device limits the step, only in the
    moments that it is `starved`, since the rest is hidden. What is left of a step goes to the
    kernels that ran while the host waited, and then to the step's other kernels.
    """
    host = Intervals(ints(windows, "start_ns"), ints(windows, "end_ns"))
    paced = Intervals(ints(windows, "begin_ns"), ints(windows, "finish_ns"))
    marks = linked.table("step_device").select(start_ns="time_ns", end_ns="done_ns")
    busy = union(union_of(kernels), union_of(marks))
    waits = intersection(union_of(blocked.filter(owner=linked.loop_thread)), busy)

    def by_phase(window: Ints, phase: Ints, lengths: Ints) -> Shares:
        sums = np.zeros((windows.height + 1, len(PHASES)))  # the last row takes those in no window
        np.add.at(sums, (window, phase), lengths)
        return sums[:-1]

    pieces = Intervals(ints(linked.phases, "start_ns"), ints(linked.phases, "end_ns"))
    own_ns = pieces.length - covered(waits, pieces)
    own = by_phase(host.covering(pieces.start), ints(linked.phases, "phase"), own_ns)
    bare = intersection(pieces, starved)
    phase = ints(linked.phases, "phase")[pieces.covering(bare.start)]
    exposed = by_phase(paced.covering(bare.start), phase, bare.length)
    # Judged together, so that the steps can be compared with each other.
    collected = windows["collected"].to_numpy()
    judged = paced.pick(collected & (ints(windows, "step") != NONE))
    if covered(starved, judged).sum() <= HOST_BOUND_SHARE * judged.length.sum():
        own[collected] = exposed[collected]

    ran = Intervals(ints(kernels, "end_ns") - ints(kernels, "busy_ns"), ints(kernels, "end_ns"))
    launch = kernels["launch_ns"].fill_null(0).to_numpy()
    launched = kernels["launch_ns"].is_not_null().to_numpy()
    window = np.where(launched, host.covering(launch), paced.covering(ints(kernels, "start_ns")))
    awaited_ns = covered(waits, ran)
    awaited, ahead = (
        by_phase(window, ints(kernels, "phase"), lengths)
        for lengths in (awaited_ns, ran.length - awaited_ns)
    )

    left = paced.length.astype(np.float64)
    shares = np.zeros_like(own)
    for claims in (own, awaited, ahead):
        granted = np.minimum(claims.sum(axis=1), left)
        shares += _divided(granted, claims)
        left -= granted
    # What remains is the device's gaps between kernels.
    work = awaited + ahead
    work[:, Phase.OTHER] += work.sum(axis=1) == 0
    shares += _divided(left, work)

    rows, phases = np.nonzero(shares)
    totals = np.diff(np.cumsum(shares, axis=1).round().astype(np.int64), axis=1, prepend=0)
    step = at(ints(linked.steps, "step"), ints(windows, "step"))
    found = {"step": step[rows], "phase": phases.astype(np.int8), "total_ns": totals[rows, phases]}
    return pl.DataFrame(found).group_by("step", "phase").sum()


def _divided(amounts: NDArray[np.float64], weights: Shares) -> Shares:
    shares: Shares = weights * (amounts / np.maximum(weights.sum(axis=1), 1))[:, None]
    return shares
