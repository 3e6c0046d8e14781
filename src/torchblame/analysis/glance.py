"""What `watch` shows from one process's small tables. No event is read."""

from dataclasses import dataclass

import polars as pl

from torchblame.analysis.budget.reduce import gather_budget
from torchblame.analysis.device.pace import with_pace
from torchblame.analysis.model.stages import Outline
from torchblame.analysis.stalls.results import Stall
from torchblame.store.live import Live

_RECENT_STEPS = 50


@dataclass(frozen=True)
class Glance:
    rank: int | None
    stage: str
    recent_step_ms: float | None  # the median of the last steps written
    # part, total_ms, and its costliest line: file, line, source, line_ms. Costliest first.
    parts: pl.DataFrame | None
    tensors: list[
        tuple[str, int, int]
    ]  # each device, with its bytes at the last step, and the peak
    sources: dict[str, str]


@dataclass(frozen=True)
class Moment:
    processes: list[Live]  # one for each rank
    step_ms: dict[str, float]  # by id: the time a step over the last seconds, where known
    stall: Stall | None
    glance: Glance | None  # of the first rank; it may be some time old
    running: bool


def glance_at(process: Outline) -> Glance:
    steps = with_pace(process.steps, process.table("step_device"))
    steps = steps.filter(~pl.col("warmup"), pl.col("found_by") != "run", stage=process.stage)
    length_ms = (pl.col("finish_ns") - pl.col("begin_ns")) / 1e6
    levels = process.table("step_memory").filter(pl.col("live_bytes") >= 0).sort("time_ns")
    levels = levels.group_by("device").agg(pl.last("live_bytes"), pl.max("peak_bytes"))
    return Glance(
        process.meta.rank,
        process.stage,
        steps.tail(_RECENT_STEPS).select(length_ms.median()).item(),
        _parts(process),
        levels.with_columns(process.text(levels["device"])).sort("device").rows(),
        dict(process.table("sources").select("file", "text").iter_rows()),
    )


def _parts(process: Outline) -> pl.DataFrame | None:
    budget = gather_budget(process, []).detail
    if budget is None:
        return None
    ms = pl.sum("total_ns") / 1e6
    lines = budget.lines.drop_nulls("file").group_by("part", "file", "line")
    costliest = lines.agg(pl.max("source"), line_ms=ms).sort("line_ms").unique("part", keep="last")
    parts = budget.lines.group_by("part").agg(total_ms=ms).join(costliest, on="part", how="left")
    return parts.sort("total_ms", "part", descending=True)
