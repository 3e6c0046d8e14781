"""The `steps` and `step_device` tables of a trace."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from torchblame.importers.device import step_device_rows, with_handover
from torchblame.importers.operators import named
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.store.schema import OpKind, SpanKind

_START, _END = pl.col("start_ns"), pl.col("start_ns") + pl.col("dur_ns")
# A last step with less than these shares of a usual one's calls and time is only a stub.
_STUB_CALLS, _STUB_TIME = 0.1, 0.5
# Time before or after the loop is left out of the sums where it would distort them: if it is this
# share of the steps' time and this long, or else so many times the steps' time.
_DISTORTING_SHARE, _DISTORTING_NS, _DISTORTING_TIMES = 0.25, 50_000_000, 5


class _Stretch(NamedTuple):
    start: int
    end: int
    found_by: str
    warmup: bool = False
    recorded: bool = True


def step_tables(
    marks: pl.DataFrame,
    frames: dict[str, pl.DataFrame],
    windows: Sequence[tuple[int, int]],
    thread: int,
    words: Vocabulary,
) -> dict[str, list[tuple[Any, ...]]]:
    """Rows that tile each window: its steps, and "edge" rows around them.

    `marks` are the `ProfilerStep` ranges. Without any, the optimizer's updates end the steps.
    """
    launches, kernels = frames["launches"], frames["kernels"]
    updates = [] if marks.height else [_update_ends(frames, window, words) for window in windows]
    device = int(bool(launches.height or kernels.height))
    steps: list[tuple[Any, ...]] = []
    step_device, number = [], 0
    for index, window in enumerate(windows):
        if marks.height:
            stretches = _without_stub(_marked(marks, *window), frames)
        elif sum(map(len, updates)) > 1:
            stretches = _between_updates(updates[index], launches, *window)
        else:
            stretches = [_Stretch(*window, "run")]
        handed = with_handover(kernels, launches, window)
        first = stretches[0]
        if first.found_by not in ("edge", "run") and (handed["given_ns"] < first.start).any():
            # What was queued before the trace began is not the first step's work.
            stretches.insert(
                0, _Stretch(first.start - 1, first.start, "edge", False, first.recorded)
            )
        step_device += step_device_rows(handed, [stretch.end for stretch in stretches])
        for start, end, found_by, warmup, recorded in stretches:
            flags = 0, int(warmup), 1, int(recorded), device
            steps.append(("train", number, thread, start, end, found_by, *flags))
            number += found_by != "edge"
    return {"steps": steps, "step_device": step_device}


def _marked(marks: pl.DataFrame, start: int, end: int) -> list[_Stretch]:
    inside = marks.filter(_START.is_between(start, end)).sort("start_ns")
    starts, reached, stretches = inside["start_ns"].to_list(), start, []
    for begin, duration, limit in zip(starts, inside["dur_ns"], [*starts[1:], end], strict=False):
        if begin > reached:
            stretches.append(_Stretch(reached, begin, "edge"))
        reached = min(begin + duration, limit)
        stretches.append(_Stretch(begin, reached, "trace"))
    if end > reached:
        stretches.append(_Stretch(reached, end, "edge"))
    return stretches


def _without_stub(stretches: list[_Stretch], frames: dict[str, pl.DataFrame]) -> list[_Stretch]:
    """The loop's last `profiler.step()` opens one more range, which leaving the profiler closes."""
    steps = [stretch for stretch in stretches if stretch.found_by == "trace"]
    if len(steps) < 2:
        return stretches
    *others, last = steps

    def calls(start: int, end: int) -> int:
        inside = _START.is_between(start, end, closed="left").sum()
        return sum(frames[table].select(inside).item() for table in ("ops", "launches"))

    usual_calls = calls(others[0].start, last.start) / len(others)
    usual_ns = np.median([step.end - step.start for step in others])
    is_stub = calls(last.start, last.end) <= _STUB_CALLS * usual_calls
    if is_stub and _own_ns(frames["launches"], last.start, last.end) < _STUB_TIME * usual_ns:
        stretches[stretches.index(last)] = last._replace(found_by="stub")
    return stretches


def _update_ends(
    frames: dict[str, pl.DataFrame], window: tuple[int, int], words: Vocabulary
) -> list[int]:
    """The ends of the `Optimizer.step` ranges that end a step.

    Of several optimizers, or one inside another, that is the last before the loop goes on: to
    its next batch, or in a loop with no DataLoader, to its next backward.
    """
    spans = frames["spans"].filter(_START.is_between(*window))
    is_update = named(words, lambda text: text.str.starts_with("Optimizer.step#"))
    ends = np.unique(spans.filter(is_update).select(_END).to_series().to_numpy())
    if len(ends) < 2:
        return [int(end) for end in ends]
    nodes = frames["ops"].select("start_ns", "kind").filter(kind=int(OpKind.BACKWARD_NODE))
    for signs in (spans.filter(kind=int(SpanKind.FETCH)), nodes):
        goes_on = np.diff(np.searchsorted(signs["start_ns"].sort().to_numpy(), ends)) > 0
        if goes_on.any():
            return [int(end) for end in ends[np.r_[goes_on, True]]]
    return [int(end) for end in ends]


def _between_updates(
    ends: list[int], launches: pl.DataFrame, start: int, end: int
) -> list[_Stretch]:
    """The first step has start-up in it, and counts as warm-up if that is long."""
    steps = [_Stretch(*when, "optimizer") for when in zip([start, *ends], ends, strict=False)]
    lengths = [step.end - step.start for step in steps[1:] or steps]

    def distorts(ns: float) -> bool:
        least_ns = max(_DISTORTING_SHARE * sum(lengths), _DISTORTING_NS)
        return ns > min(least_ns, _DISTORTING_TIMES * sum(lengths))

    if steps and distorts(ends[0] - start - float(np.median(lengths))):
        steps[0] = steps[0]._replace(warmup=True, recorded=False)
    reached = ends[-1] if ends else start
    if end > reached:
        counts = not distorts(_own_ns(launches, reached, end))
        steps.append(_Stretch(reached, end, "edge", recorded=counts))
    return steps


def _own_ns(launches: pl.DataFrame, start: int, end: int) -> int:
    """Less the time in the device's calls: the profiler waits for it as it stops."""
    return end - start - int(launches.filter(_START.is_between(start, end))["dur_ns"].sum())


def loop_thread(marks: pl.DataFrame, *busy: pl.DataFrame) -> int:
    """The thread that marks the steps, if it does any work; else the one that does most."""
    marking = marks["thread"].unique().to_list()
    for events in busy:
        counts = events["thread"].value_counts().sort("count", "thread", descending=[True, False])
        if threads := counts["thread"].to_list():
            return int(next((thread for thread in threads if thread in marking), threads[0]))
    return int(min(marking, default=0))
