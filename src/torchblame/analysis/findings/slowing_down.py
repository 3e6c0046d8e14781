"""Steps that take longer and longer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from torchblame.analysis.findings.facts import LINE, ON_THE_BACKWARD_CALL, Facts, Finding, typical
from torchblame.analysis.findings.whole_run import stretch_lines
from torchblame.analysis.model.wording import duration, number
from torchblame.analysis.time.contention import steps_on_the_machine
from torchblame.analysis.time.timeline import TASK_PREFIX

ID = "slowing-down"

_PARTS, _FEWEST_STEPS = 6, 24
_LEAST_FACTOR, _LEAST_MS = 1.5, 1.0
# A machine's speed, or a change of shapes, moves in a jump. Growth shows between most parts.
_FEWEST_RISES, _LEAST_RISE, _MOST_FALL = 3, 0.08, 0.25
_LEAST_ON_LINE = 0.25  # of the growth
_MORE_CALLS = 1.5
_IN_BACKWARD = 0.75  # of a line's growth; with less, its forward grows too

_KEPT_GRAPH = (
    "Backward runs through every earlier step: `detach()` what is carried from one step to the "
    "next, and drop `retain_graph=True`."
)
_PILES_UP = (
    "Something is added in every step and never removed, such as a hook or a list's entry: add "
    "it once before the loop, or remove it after use."
)
_GROWS = "Find what this line works on that grows, such as a list or a concatenation, and bound it."
_NO_LINE = "Look for a list, cache or graph that grows, and check the machine for throttling."


class _Growth(NamedTuple):
    """Of one line, per step: early in the run, and later."""

    file: str
    line: int
    ms: tuple[float, float]
    calls: tuple[float, float] | None = None
    in_backward: bool = False


def find(facts: Facts) -> Iterator[Finding]:
    parts = _parts(facts)
    if parts is None or not _keeps_growing(parts):
        return
    first, last = parts.row(0, named=True), parts.row(-1, named=True)
    # A busy start can hide the growth on the wall's clock.
    clock = "wall" if last["wall"] >= _LEAST_FACTOR * first["wall"] else "own"
    evidence = (
        f"Steps slow down from {duration(first[clock])} (steps {first['first']}–{first['last']}) "
        f"to {duration(last[clock])} ({last['first']}–{last['last']}), "
        f"{last[clock] / first[clock]:.1f} times as long"
        f"{', apart from waiting for a core' * (clock == 'own')}."
    )
    saving_ms = float(np.mean((parts["own"] - first["own"]).clip(0).to_numpy()))
    least_ms = _LEAST_ON_LINE * (last["own"] - first["own"])
    grown = _in_recorded_steps(facts, least_ms) or _in_samples(facts, parts, least_ms)
    if grown is None:
        yield Finding(evidence, _NO_LINE, saving_ms=saving_ms)
        return
    what = "This line's backward" if grown.in_backward else "This line"
    evidence += f" {what} grows from {duration(grown.ms[0])} to {duration(grown.ms[1])} a step"
    fix = _GROWS
    if grown.calls and grown.calls[1] > _MORE_CALLS * grown.calls[0]:
        evidence += f", and from {number(grown.calls[0])} to {number(grown.calls[1])} operators"
        fix = _KEPT_GRAPH if grown.in_backward else _PILES_UP
    module = facts.module_of(grown.file, grown.line)
    yield Finding(f"{evidence}.", fix, grown.file, grown.line, module, saving_ms=saving_ms)


def _parts(facts: Facts) -> pl.DataFrame | None:
    """The run in equal parts: `first` and `last` step, and medians. `own` is less the queueing."""
    steps = facts.run.once(steps_on_the_machine).filter(~pl.col("warmup"))
    # Recording slows a step, so only the more numerous kind counts.
    steps = steps.filter(observed=2 * steps["observed"].sum() > steps.height)
    steps = (
        steps.group_by("start", "step")
        .agg(pl.mean("total_ms", "probe_ms"), own=(pl.col("total_ms") - pl.col("queued_ms")).mean())
        .sort("start", "step")
    )
    if steps.height < _FEWEST_STEPS:
        return None
    return steps.group_by(
        part=pl.int_range(pl.len()) * _PARTS // pl.len(), maintain_order=True
    ).agg(
        first=pl.first("step"),
        last=pl.last("step"),
        wall=pl.median("total_ms"),
        own=pl.median("own"),
        probe=pl.median("probe_ms"),
    )


def _keeps_growing(parts: pl.DataFrame) -> bool:
    times = parts["own"].to_numpy()
    growth, rises = times[-1] - times[0], np.diff(times)
    slower_core = max((parts["probe"][-1] or 1) / (parts["probe"][0] or 1), 1)
    return bool(
        growth >= _LEAST_MS
        and times[-1] >= _LEAST_FACTOR * slower_core * times[0]
        and (rises >= _LEAST_RISE * growth).sum() >= _FEWEST_RISES
        and rises.min() >= -_MOST_FALL * growth
    )


def _in_recorded_steps(facts: Facts, least_ms: float) -> _Growth | None:
    """The first few against the last few. These have backward on its forward line, and counts."""
    steps = facts.recorded_steps["step"]
    count = max(min(len(steps) // 2, 3), len(steps) // _PARTS)
    lines = facts.run.step_lines.filter(process="main").drop_nulls("file")
    figures = pl.col("total_ms", "backward_ms", "calls")
    lines = lines.group_by("step", *LINE).agg(figures.sum())

    def usual(chosen: pl.Series) -> pl.DataFrame:
        every = lines.select(LINE).unique().join(chosen.to_frame(), how="cross")
        rows = every.join(lines, on=["step", *LINE], how="left")
        return rows.group_by(LINE).agg(typical(figures.fill_null(0)))

    both = usual(steps.head(count)).join(usual(steps.tail(count)), on=LINE, suffix="_late")
    both = both.with_columns(growth=pl.col("total_ms_late") - pl.col("total_ms"))
    if (
        both.is_empty()
        or (top := both.sort("growth", *LINE).row(-1, named=True))["growth"] < least_ms
    ):
        return None
    in_backward = top["backward_ms_late"] - top["backward_ms"] > _IN_BACKWARD * top["growth"]
    file, line = top["file"], top["line"]
    if in_backward:
        file, line = _maker_of_nodes(facts, file, line)
    return _Growth(
        file,
        line,
        (top["total_ms"], top["total_ms_late"]),
        (top["calls"], top["calls_late"]),
        in_backward,
    )


def _maker_of_nodes(facts: Facts, file: str, line: int) -> tuple[str, int]:
    """Nodes from before a window stay on `.backward()`. A line builds their like in each step."""
    is_node = pl.col("op").str.starts_with(TASK_PREFIX) & ~pl.col("op").str.contains(
        "AccumulateGrad"
    )
    nodes = facts.costs.filter(is_node).drop_nulls("file")
    old = nodes.filter(ON_THE_BACKWARD_CALL, file=file, line=line)
    makers = nodes.filter(~ON_THE_BACKWARD_CALL)
    if old["calls"].sum() <= makers.filter(file=file, line=line)["calls"].sum():
        return file, line
    part = pl.col("calls") / pl.col("calls").sum().over("op") * pl.col("old_calls")
    shared = makers.join(old.group_by("op").agg(old_calls=pl.sum("calls")), on="op")
    lines = shared.with_columns(part=part).group_by(LINE).agg(pl.sum("part")).sort("part", *LINE)
    return (lines["file"][-1], lines["line"][-1]) if lines.height else (file, line)


def _in_samples(facts: Facts, parts: pl.DataFrame, least_ms: float) -> _Growth | None:
    """The budget's stretches in the first third of the run against those in the last."""
    run = facts.run
    if run.budget is None:
        return None
    middle = (pl.col("first_step") + pl.col("last_step")) / 2
    sides = []
    for chosen in (middle <= parts["last"][1], middle >= parts["first"][-2]):
        chosen &= pl.col("stage") == run.stage
        steps = max(int(run.budget.stretches.filter(chosen)["steps"].sum()), 1)
        sides.append(stretch_lines(run, chosen).group_by(LINE).agg(pl.sum("ms") / steps))
    both = sides[1].join(sides[0], on=LINE, how="left", suffix="_early").fill_null(0)
    growth = pl.col("ms") - pl.col("ms_early")
    grown = both.filter(growth >= least_ms).sort(growth, *LINE)
    if grown.is_empty():
        return None
    file, line, late_ms, early_ms = grown.row(-1)
    return _Growth(file, line, (early_ms, late_ms))
