"""Sums one process into the rows of `Run.costs`."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Ints, at
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import (
    CHARGES,
    PHASES,
    WORK_CHARGES,
    Kind,
    Linked,
    Outline,
    Phase,
)
from torchblame.analysis.time.shapes import with_all_shapes
from torchblame.store.schema import NONE

UNEXPLAINED, UNATTRIBUTED = "(unexplained)", "(unattributed)"
COMPILING, PROFILER = "(compiling)", "(profiler)"

TIMES = ("op_ms", "backward_ms", "recompute_ms", "python_ms", "total_ms")
DEVICE = ("device_ms", "device_backward_ms")
MEMORY = ("alloc_bytes", "peak_bytes", "growth_bytes")
WORK = ("flops", "bytes", "timed_flops", "timed_bytes", "timed_ms")
OPERATOR = ("calls", "self_ms", "op_total_ms", *WORK)
FIGURES = (*TIMES, *DEVICE, "estimated_ms", "ops", *MEMORY, *OPERATOR)

_KEYS = ("owner", "stack", "module", "kind", "phase", "region", "name", "shapes")
_STEP_KEYS = ["step", "owner", "stack", "kind"]
_HOST_SUMS = ("blamed_ns", "self_ns", "total_ns", "calls", "ops")
# Threads that come and go are numbered, and would each get rows of their own.
_THREAD_NUMBER = re.compile(r"^(Thread|Dummy|ThreadPoolExecutor|asyncio|thread)[-_ ][\d_]+")
_KIND = pl.col("kind")
_IS_BACKWARD = _KIND.is_in([Kind.BACKWARD, Kind.RECOMPUTE])


def total(columns: Sequence[str]) -> pl.Expr:
    """Aggregates by summing, except that what was never measured stays null."""
    chosen = pl.col(list(columns))
    return pl.when(chosen.count() > 0).then(chosen.sum())


class Costs:
    """Adds up one process's windows."""

    def __init__(self, process: Outline) -> None:
        self._process = process
        self._weights = process.steps["weight"].to_numpy()
        even = process.meta.role == "main" and process.steps["weight"].is_in([0.0, 1.0]).all()
        self._by_step = [] if even else ["step"]
        self._sums = pl.DataFrame(schema=dict.fromkeys(_HOST_SUMS, pl.Float64))

    def add_window(self, linked: Linked, charges: list[pl.DataFrame]) -> None:
        named = (
            linked.with_operators(_charged(linked, rows))
            if "op" in rows.columns
            else _charged(linked, rows)
            for rows in charges
        )
        own = _op_costs(linked, self._by_step), _python_costs(linked.python, self._by_step)
        self._add(*own, *map(self._by_keys, named))

    def add_python(self, rows: pl.DataFrame) -> None:
        self._add(
            _python_costs(rows, self._by_step).with_columns(module=NONE, name=NONE, shapes=NONE)
        )

    def add_charges(self, rows: pl.DataFrame) -> None:
        self._add(self._by_keys(_charged(self._process, rows)))

    def table(self) -> pl.DataFrame:
        """`OnStacks.costs`."""
        measured = [column for column in CHARGES if column in self._sums.columns]
        sums = with_all_shapes(self._sums, _KEYS)
        return _in_words(self._process, _figures(self._process, sums, measured))

    def _by_keys(self, charged: pl.DataFrame) -> pl.DataFrame:
        figures = [column for column in CHARGES if column in charged.columns]
        return charged.group_by(*_KEYS, *self._by_step).agg(total(figures))

    def _add(self, *parts: pl.DataFrame) -> None:
        costs = pl.concat([self._sums.clear(), *parts], how="diagonal_relaxed")
        sums = [*_HOST_SUMS, *(column for column in CHARGES if column in costs.columns)]
        costs = costs.with_columns(pl.col(sums).cast(pl.Float64), pl.col(_KEYS).fill_null(NONE))
        if self._by_step:
            costs = self._weighed(costs, sums)
        costs = share_out(self._process, costs, sums)
        costs = costs.with_columns(estimated_ns=pl.col("blamed_ns") * pl.col("share").is_not_null())
        costs = pl.concat([self._sums, costs], how="diagonal_relaxed")
        self._sums = costs.group_by(_KEYS).agg(total([*sums, "estimated_ns"]))

    def _weighed(self, costs: pl.DataFrame, sums: list[str]) -> pl.DataFrame:
        outside = float(self._process.meta.role == "main")
        weight = at(self._weights, ints(costs, "step"), outside)
        # The device's sums are scaled already, from the steps that have them to all.
        collected = self._process.steps.filter("recorded", "device")["weight"].to_numpy()
        for_device = weight / collected.mean() if len(collected) else weight
        return costs.with_columns(
            pl.col(name) * (for_device if "device" in name else weight)
            for name in sums
            if name not in ("peak_bytes", "growth_bytes", *WORK_CHARGES)
        )


def step_costs(linked: Linked, charges: list[pl.DataFrame]) -> pl.DataFrame:
    """`OnStacks.step_costs`."""
    keys, is_call = _STEP_KEYS, (pl.col("parent") == NONE) & (pl.col("op_kind") != NONE)
    parts = [
        linked.ops.lazy().filter("recorded").select(*keys, total_ns="blamed_ns", calls=is_call),
        linked.python.lazy().select(*keys, total_ns="dur_ns"),
        *(
            rows.lazy().select(*keys, "device_ns")
            for rows in charges
            if {*keys, "device_ns"} <= set(rows.columns)
        ),
    ]
    return _by_step_and_line(linked, parts)


def python_step_costs(process: Outline, rows: pl.DataFrame) -> pl.DataFrame:
    return _by_step_and_line(process, [rows.lazy().select(*_STEP_KEYS, total_ns="dur_ns")])


def _by_step_and_line(linked: Outline, parts: list[pl.LazyFrame]) -> pl.DataFrame:
    keys, parts = (
        _STEP_KEYS,
        [*parts, pl.LazyFrame(schema={"device_ns": pl.Int64, "calls": pl.Int64})],
    )
    sums = pl.concat(parts, how="diagonal_relaxed").filter(pl.col("step") >= 0)
    # One stack stands for all those of its line, which keeps a long run's table small.
    numbered = linked.stacks.select("file", "line", stack=pl.int_range(pl.len()))
    first = numbered.select(pl.min("stack").over("file", "line"))
    rows = sums.group_by(keys).agg(pl.sum("total_ns", "calls"), total(["device_ns"])).collect()
    rows = rows.with_columns(gather(first, rows["stack"]).fill_null(NONE))
    rows = rows.group_by(keys).agg(pl.sum("total_ns", "calls"), total(["device_ns"]))
    rows = share_out(linked, rows.cast({"calls": pl.Float64}), ["total_ns", "device_ns", "calls"])
    return rows.select(
        "total_ns",
        "device_ns",
        "calls",
        *line_keys(linked),
        backward_ns=pl.col("total_ns") * _IS_BACKWARD,
        step=gather(linked.steps.select("step"), rows["step"]).to_series(),
    )


def _op_costs(linked: Linked, extra_keys: list[str]) -> pl.DataFrame:
    ops = linked.ops
    is_op = (pl.col("op_kind") != NONE) & (_KIND != Kind.OWN)
    rows = ops.lazy().with_columns(
        pl.when(is_op).then(pl.col("name", "shapes")).otherwise(NONE),
        total_ns=pl.col("dur_ns") * pl.Series(~_recursive(ints(ops, "parent"), ints(ops, "name"))),
        calls=pl.col("counted") & is_op,
        ops=pl.col("outermost") & (_KIND == Kind.FORWARD),
    )
    sums = [pl.sum("blamed_ns", "self_ns", "total_ns", "calls", "ops")]
    keys = [key for key in _KEYS if key != "module"]
    grouped = rows.filter("recorded").group_by(*keys, *extra_keys).agg(sums)
    return grouped.with_columns(module=NONE).collect()


def _recursive(parent: Ints, name: Ints) -> Flags:
    """Whether an operator is inside one of its own name, whose total already has its time."""
    found = np.zeros(len(parent), dtype=bool)
    rows = np.flatnonzero(parent >= 0)
    above = parent[rows]
    while len(rows):
        same = name[above] == name[rows]
        found[rows[same]] = True
        above = parent[above]
        climbs = np.flatnonzero(~same & (above >= 0))
        rows, above = rows[climbs], above[climbs]
    return found


def _python_costs(python: pl.DataFrame, extra_keys: list[str]) -> pl.DataFrame:
    keys = ["owner", "stack", "kind", "phase", "region", *extra_keys]
    return python.group_by(keys).agg(blamed_ns=pl.sum("dur_ns"))


def _charged(linked: Outline, rows: pl.DataFrame) -> pl.DataFrame:
    defaults = {"owner": linked.loop_thread, "kind": Kind.FORWARD, "phase": Phase.OTHER}
    defaults |= dict.fromkeys(["op", "step", "module", "region", "stack", "name", "shapes"], NONE)
    rows = rows.with_columns(
        (pl.col(key).fill_null(int(value)) if key in rows.columns else pl.lit(int(value))).alias(
            key
        )
        for key, value in defaults.items()
    )
    if "device_ns" in rows.columns:
        adrift = (pl.col("op") == NONE) & (pl.col("stack") == NONE)
        rows = rows.with_columns(kind=pl.when(adrift).then(int(Kind.UNATTRIBUTED)).otherwise(_KIND))
    return rows


def _figures(linked: Outline, costs: pl.DataFrame, measured: list[str]) -> pl.DataFrame:
    def figure(column: str, covered: pl.Expr | bool = True) -> pl.Expr:
        if column not in measured:
            return pl.lit(None, pl.Float64).alias(column)
        return pl.when(covered).then(pl.col(column).fill_null(0))

    def ms(condition: pl.Expr | bool, nanoseconds: pl.Expr) -> pl.Expr:
        return nanoseconds * pl.when(condition).then(1e-6).otherwise(0)

    host = pl.col("blamed_ns").fill_null(0)
    in_ledger = (pl.col("owner") == linked.loop_thread) | (linked.meta.memory_threads == "all")
    return costs.select(
        *_KEYS,
        *(figure(column, in_ledger) for column in MEMORY),
        *(pl.col(name) if name in measured else figure(name) for name in WORK_CHARGES),
        pl.col("ops", "calls").fill_null(0),
        op_ms=ms(_KIND == Kind.FORWARD, host),
        backward_ms=ms(_IS_BACKWARD, host),
        recompute_ms=ms(_KIND == Kind.RECOMPUTE, host),
        python_ms=ms(_KIND >= Kind.PYTHON, host),
        total_ms=ms(True, host),
        estimated_ms=ms(True, pl.col("estimated_ns").fill_null(0)),
        device_ms=ms(~_IS_BACKWARD, figure("device_ns")),
        device_backward_ms=ms(_IS_BACKWARD, figure("device_ns")),
        self_ms=ms(True, pl.col("self_ns").fill_null(0)),
        op_total_ms=ms(True, pl.col("total_ns").fill_null(0)),
    ).with_columns(timed_ms=pl.col("timed_ns") / 1e6)


def line_keys(linked: Outline) -> list[pl.Expr]:
    """Where a row goes among the lines. `label` names those that have no stack."""
    stack = pl.when(_KIND < Kind.COMPILE).then("stack").otherwise(NONE).cast(pl.Int64)
    labels = {Kind.COMPILE: COMPILING, Kind.OWN: PROFILER, Kind.UNATTRIBUTED: UNATTRIBUTED}
    threads = {
        thread: name if thread == linked.loop_thread else _THREAD_NUMBER.sub(r"\1", name)
        for thread, name in linked.threads.items()
    }
    return [
        pl.lit(linked.meta.role).alias("process"),
        pl.col("owner")
        .replace_strict(threads, default="unknown thread", return_dtype=pl.String)
        .alias("thread"),
        stack.alias("stack"),
        _KIND.replace_strict(labels, default=UNEXPLAINED, return_dtype=pl.String).alias("label"),
    ]


def _in_words(linked: Outline, costs: pl.DataFrame) -> pl.DataFrame:
    holder = gather(linked.modules.select("root", "path"), costs["module"])
    return costs.select(
        *line_keys(linked),
        *holder.select(pl.all().name.prefix("holder_")),
        *FIGURES,
        loop=pl.col("owner") == linked.loop_thread,
        phase=pl.col("phase").replace_strict(dict(enumerate(PHASES)), return_dtype=pl.String),
        region=linked.text(costs["region"]),
        op=linked.text(costs["name"]),
        shapes=linked.text(costs["shapes"]),
    )
