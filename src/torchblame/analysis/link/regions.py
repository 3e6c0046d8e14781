"""Named spans of time: `torchblame.region` and `record_function`."""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.model.intervals import Ints, at, distinct, innermost, look_up, nest
from torchblame.analysis.model.stages import Outline
from torchblame.store.schema import SpanKind

_IS_REGION = pl.col("kind").is_in([SpanKind.REGION, SpanKind.ANNOTATION])


class Regions:
    def __init__(self, events: Events, engine_threads: list[int], loop_thread: int) -> None:
        self._axis, self._engines, self._loop = events.axis, engine_threads, loop_thread
        chosen = events.spans.rows.select(_IS_REGION).to_series().to_numpy()
        parent, when = nest(events.spans.when.pick(chosen))
        self._edges = distinct(when.edges())
        self._name = at(
            ints(events.spans.rows, "name")[chosen], innermost(when, parent, self._edges)
        )

    def at(self, places: Ints) -> Ints:
        """The innermost region's name. Autograd's own threads are in the loop's region."""
        name = self._own(places)
        if self._engines:
            rows = np.flatnonzero((name < 0) & np.isin(self._axis.thread(places), self._engines))
            name[rows] = self._own(self._axis.place(self._loop, self._axis.time(places[rows])))
        return name

    def _own(self, places: Ints) -> Ints:
        return look_up(self._edges, self._name, places)


def sum_regions(linked: Outline) -> pl.DataFrame:
    """`Reduced.regions`. A region may outlast a step: only its time in recorded steps counts."""
    spans, windows = linked.table("spans").filter(_IS_REGION), linked.windows
    start, end = ints(windows, "start_ns"), ints(windows, "end_ns")
    weight = at(linked.steps["weight"].to_numpy(), ints(windows, "step"), 1.0)
    elapsed = np.r_[0, np.cumsum((end - start) * weight)]

    def recorded_until(time: Ints) -> np.ndarray:
        window = np.searchsorted(start, time, "right") - 1
        within = np.minimum(time, at(end, window)) - at(start, window)
        return np.where(window >= 0, elapsed[window] + within * at(weight, window), 0)

    first = ints(spans, "start_ns")
    last = first + ints(spans, "dur_ns").clip(0)
    window = np.searchsorted(end, first, "right")
    overlaps = np.r_[start, np.iinfo(np.int64).max][window] <= last
    spans = spans.select(
        linked.text(spans["name"]),
        calls=np.r_[weight, 0][window] * overlaps,
        total_ns=recorded_until(last) - recorded_until(first),
    )
    return spans.filter(pl.col("calls") > 0).group_by("name").agg(pl.sum("calls", "total_ns"))
