"""The budget's stretches, which the pulse times on the host, as the device went through them."""

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import covered, union_of
from torchblame.analysis.device.pace import with_pace
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Intervals
from torchblame.analysis.model.stages import Outline
from torchblame.store.schema.pulse import StretchKind

# A step that was long on the host stays so if its pace is this many times its neighbours'.
_LONG_FACTOR, _NEIGHBOURS = 1.5, 15


def device_times(process: Outline, stretches: pl.DataFrame) -> pl.DataFrame:
    """For each stretch: `behind_ns`, the part in which a device still worked on earlier steps,
    `paced_ns`, what its steps took at the device's pace, and their neighbours' `usual_pace_ns`.
    """
    marks = process.table("step_device")
    behind = union_of(marks.select(start_ns="time_ns", end_ns="done_ns"))
    steps = with_pace(process.steps, marks)
    host = Intervals(ints(steps, "start_ns"), ints(steps, "end_ns"))
    pace = pl.col("finish_ns") - pl.col("begin_ns")
    steps = steps.select(
        "stage",
        "step",
        behind=covered(behind, host),
        host=host.length,
        pace=pace,
        usual=pace.rolling_median(_NEIGHBOURS, min_samples=1, center=True).over("stage"),
        count=pl.lit(1),
    )
    start, total, count = (ints(stretches, key) for key in ("start_ns", "total_ns", "steps"))
    behind_ns = covered(behind, Intervals(start, start + total)).astype(np.float64)
    paced_ns, usual_ns = np.zeros((2, stretches.height))
    # Stretches interleave, so one of several steps goes by those with no stretch to themselves.
    alone = stretches.filter(steps=1).select("stage", step="first_step")
    shared = steps.join(alone, on=["stage", "step"], how="anti")
    for chosen, among in ((count == 1, steps), (count > 1, shared)):
        for (stage,), own in among.sort("step").group_by("stage"):
            rows = np.flatnonzero(chosen & stretches["stage"].eq_missing(stage).to_numpy())
            sums = _sums(own, stretches[rows])
            behind_ns[rows] = total[rows] * sums["behind"] / np.maximum(sums["host"], 1)
            paced_ns[rows] = count[rows] * sums["pace"] / np.maximum(sums["count"], 1)
            usual_ns[rows] = sums["usual"] / np.maximum(sums["count"], 1)
    return pl.DataFrame({"behind_ns": behind_ns, "paced_ns": paced_ns, "usual_pace_ns": usual_ns})


def at_device_pace(
    stretches: pl.DataFrame, change_ns: pl.Series, usual_pace_ns: pl.Series
) -> pl.DataFrame:
    """Once its waiting has gone to earlier steps, a step with an `.item()` is no longer long."""
    stretches = stretches.with_columns(pl.col("total_ns") + change_ns.round().cast(pl.Int64))
    usual_ns = pl.max_horizontal("usual_ns", usual_pace_ns.round().cast(pl.Int64))
    is_long = pl.col("kind") == StretchKind.LONG
    only_waited = is_long & (pl.col("total_ns") < _LONG_FACTOR * pl.col("steps") * usual_ns)
    return stretches.with_columns(
        kind=pl.when(only_waited).then(int(StretchKind.USUAL)).otherwise("kind"),
        usual_ns=pl.when(~only_waited, pl.col("usual_ns").is_not_null()).then(usual_ns),
    )


def _sums(steps: pl.DataFrame, stretches: pl.DataFrame) -> dict[str, np.ndarray]:
    """Each figure of `steps`, over the numbers that each stretch spans."""
    first = np.searchsorted(steps["step"], stretches["first_step"])
    last = np.searchsorted(steps["step"], stretches["last_step"], "right")
    running = {c.name: np.r_[0, np.cumsum(c.to_numpy())] for c in steps.drop("stage", "step")}
    return {name: sums[last] - sums[first] for name, sums in running.items()}
