"""Takes the cost of tracing out of the portable recorder's Python time.

Tracing adds about a microsecond to each line and call, so only the short pieces of Python time are
too long. What they really take is estimated twice: from the traced lengths, less the tracer's least
cost; and from the pulse, in steps that were not traced. Each counts by how well it is known.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from torchblame.analysis.budget.sightings import find_sightings
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Ints, at
from torchblame.analysis.model.stages import Kind, Linked, Phase
from torchblame.store.schema import NONE
from torchblame.store.schema.pulse import UNCHECKED_PYTHON, StretchKind

_SHORT_NS, _NEARLY_ALWAYS = 100_000, 0.99
_TRACER_QUANTILE = 0.1  # the pieces up to here are nearly all tracing
_LEAST_SHARE = 0.02  # of a piece, that is the program's
# How far off an estimate may be: the one from traced lengths, and operators' time between steps.
_TRACED_ERROR, _OPERATOR_ERROR = 0.5, 0.1


class _Untraced:
    """Of one process: `stack`, with the time and its variance in an untraced step."""

    def __init__(self) -> None:
        self.rows: pl.DataFrame | None = None
        self.tick_ns = 0.0  # what one sample more would add to that
        self._read = False

    def read(self, window: Linked) -> None:
        seen, self._read = None if self._read else find_sightings(window), True
        if seen is None or UNCHECKED_PYTHON in window.table("notes")["id"]:
            return
        usual = seen.stretches.with_row_index("stretch").cast({"stretch": pl.Int64})
        usual = usual.filter("steady", kind=int(StretchKind.USUAL), stage=window.stage)
        rows = seen.rows.join(usual.select("stretch", "steps"), on="stretch")
        # Some stretches were sampled far more closely than the rest, and count for that much more.
        rows = rows.with_columns(density=(pl.sum("samples") / pl.sum("total_ns")).over("stretch"))
        steps = rows.unique("stretch").select((pl.col("steps") * pl.col("density")).sum()).item()
        if steps:
            self.tick_ns = 1 / steps
            self.rows = rows.filter(pl.col("label").is_null(), ~pl.col("in_backward")).select(
                "stack",
                seen_ns=pl.col("total_ns") * pl.col("density") / steps,
                variance=pl.col("visits") / steps**2,
            )


def without_tracing(window: Linked) -> Linked:
    """With `python` and `phases` shortened, for summing. They no longer fill the timeline."""
    if window.meta.lines != "traced" or not window.meta.whole_run:
        return window
    length = pl.col("dur_ns")
    # A line that nearly always passes at once is long only when its thread is interrupted, and
    # tracing has made that as much likelier as it has made the line slower.
    nearly_always = (length < _SHORT_NS).mean().over("stack") > _NEARLY_ALWAYS
    is_short = (pl.col("kind") == Kind.PYTHON) & (pl.col("op") == NONE)
    is_short &= (length < _SHORT_NS) | nearly_always
    tracer_ns = length.filter(is_short).quantile(_TRACER_QUANTILE)
    python = window.python.with_columns(
        short=is_short,
        true_ns=pl.when(is_short)
        .then(pl.max_horizontal(length - tracer_ns, length * _LEAST_SHARE))
        .otherwise(length),
    )
    untraced = window.carried[_Untraced]
    untraced.read(window)
    if untraced.rows is not None and python["short"].any():
        python = _checked_by_pulse(window, python, untraced.rows, untraced.tick_ns)
    python = python.with_columns(pl.col("true_ns").round().cast(pl.Int64))
    return replace(
        window,
        python=python.with_columns(dur_ns="true_ns").select(window.python.columns),
        phases=_shortened_phases(window, python),
    )


def _checked_by_pulse(
    window: Linked, python: pl.DataFrame, seen: pl.DataFrame, tick_ns: float
) -> pl.DataFrame:
    in_view = (pl.col("thread") == window.loop_thread) & (pl.col("phase") != Phase.BACKWARD)
    ops = window.ops.filter("recorded", in_view, pl.col("kind") < Kind.COMPILE)
    group_of = _groups(window, ints(ops, "stack"))

    def grouped(rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns(group=at(group_of, ints(rows, "stack")))

    python = grouped(python).with_columns(checked=in_view & pl.col("short"))
    others = pl.concat(
        [
            python.filter(in_view, ~pl.col("short"), pl.col("kind") < Kind.COMPILE).select(
                "group", other_ns="dur_ns"
            ),
            grouped(ops).select("group", other_ns="blamed_ns"),
        ]
    )
    steps = _recorded_steps(window)
    groups = (
        python.filter("checked", pl.col("group") >= 0)
        .group_by("group")
        .agg(traced=pl.sum("dur_ns"), guess=pl.sum("true_ns"), steps=pl.n_unique("step"))
        # What most steps don't run, the pulse's usual steps may not have run at all.
        .filter(pl.col("steps") * 2 > steps)
        .join(others.group_by("group").sum(), on="group", how="left")
        .join(grouped(seen).drop("stack").group_by("group").sum(), on="group", how="left")
        .fill_null(0)
    )
    traced, other = pl.col("traced"), pl.col("other_ns")
    measured = pl.col("seen_ns") * steps - other
    doubt = (pl.col("variance") + tick_ns**2) * steps**2 + (_OPERATOR_ERROR * other) ** 2
    trust = 1 / (1 + doubt / (_TRACED_ERROR * traced) ** 2)
    true = (trust * measured + (1 - trust) * pl.col("guess")).clip(traced * _LEAST_SHARE, traced)
    factors = groups.select("group", factor=true / traced)
    python = python.join(factors, on="group", how="left", maintain_order="left")
    checked_ns = pl.when("checked").then(pl.col("dur_ns") * pl.col("factor"))
    return python.with_columns(true_ns=checked_ns.fill_null(pl.col("true_ns")))


def _recorded_steps(window: Linked) -> float:
    """How many this window counts; it may hold only a part of one."""
    spans, steps = window.windows, window.steps
    whole_ns = at(ints(steps, "end_ns") - ints(steps, "start_ns"), ints(spans, "step"), 1)
    return float(((ints(spans, "end_ns") - ints(spans, "start_ns")) / whole_ns.clip(1)).sum())


def _groups(window: Linked, op_stacks: Ints) -> Ints:
    """For each stack, a number that it shares with those that the pulse cannot tell from it.

    A thread gives up the GIL only at calls and at the ends of loops. So a series of lines that run
    no operator is one group, with all that they call. Any other line is a group by itself.
    """
    stacks = window.stacks
    parent, blamed = ints(stacks, "parent").tolist(), ints(stacks, "blamed").tolist()
    places = stacks.select("frame_file", "frame_function", "frame_line").rows()
    on_path = {NONE}
    for stack in np.unique(op_stacks).tolist():
        while stack not in on_path:
            on_path.add(stack)
            stack = parent[stack]
    op_lines: dict[tuple[str, str], list[int]] = defaultdict(list)
    for file, function, line in sorted({places[stack] for stack in on_path - {NONE}}):
        op_lines[file, function].append(line)

    numbers: dict[tuple[object, ...], int] = {}
    group, in_series = [NONE] * len(parent), [False] * (len(parent) + 1)
    for stack, (file, function, line) in enumerate(places):
        if in_series[parent[stack]]:
            group[stack], in_series[stack] = group[parent[stack]], True
        elif blamed[stack] >= 0 and file is not None:
            lines = op_lines[file, function]
            series = bisect_left(lines, line)
            in_series[stack] = blamed[stack] == stack and line not in lines[series : series + 1]
            key = (file, function, "series", series) if in_series[stack] else places[blamed[stack]]
            group[stack] = numbers.setdefault(key, len(numbers))
    return np.array(group, dtype=np.int64)


def _shortened_phases(window: Linked, python: pl.DataFrame) -> pl.DataFrame:
    removed = (
        python.filter(thread=window.loop_thread)
        .group_by("step", "phase")
        .agg(removed_ns=(pl.col("dur_ns") - pl.col("true_ns")).sum())
    )
    phases = window.phases.join(removed, on=["step", "phase"], how="left", maintain_order="left")
    length = pl.col("end_ns") - pl.col("start_ns")
    share = pl.col("removed_ns").fill_null(0) / length.sum().over("step", "phase").clip(1)
    shortened = pl.col("end_ns") - (length * share.clip(0, 1)).round().cast(pl.Int64)
    return phases.with_columns(shortened).drop("removed_ns")
