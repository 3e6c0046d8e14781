"""Sums one linked process into the rows of `Run.costs`."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Ints, at
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import CHARGES, PHASES, Kind, Linked, Phase
from torchblame.analysis.time.flops import op_flops
from torchblame.store.schema import NONE

UNEXPLAINED, UNATTRIBUTED = "(unexplained)", "(unattributed)"
COMPILING, PROFILER = "(compiling)", "(profiler)"

TIMES = ("op_ms", "backward_ms", "recompute_ms", "python_ms", "total_ms")
DEVICE = ("device_ms", "device_backward_ms")
MEMORY = ("alloc_bytes", "peak_bytes", "growth_bytes")
OPERATOR = ("calls", "self_ms", "op_total_ms", "flops")
FIGURES = (*TIMES, *DEVICE, "estimated_ms", "ops", *MEMORY, *OPERATOR)

_KEYS = ("owner", "stack", "module", "kind", "phase", "region", "name", "shapes")
# Threads that come and go are numbered, and would each get rows of their own.
_THREAD_NUMBER = re.compile(r"^(Thread|Dummy|ThreadPoolExecutor|asyncio|thread)[-_ ][\d_]+")
_KIND = pl.col("kind")
_IS_BACKWARD = _KIND.is_in([Kind.BACKWARD, Kind.RECOMPUTE])


def total(columns: Sequence[str]) -> pl.Expr:
    """Aggregates by summing, except that what was never measured stays null."""
    chosen = pl.col(list(columns))
    return pl.when(chosen.count() > 0).then(chosen.sum())


def find_costs(
    linked: Linked, charges: list[pl.DataFrame], step_weights: np.ndarray | None = None
) -> pl.DataFrame:
    """`step_weights` says how many times each step counts: a worker's batches stand for others."""
    weighted = ["step"] if step_weights is not None else []
    parts = [_op_costs(linked, weighted), _python_costs(linked, weighted)]
    parts += [_charged(linked, rows, weighted) for rows in charges]
    costs = pl.concat(parts, how="diagonal_relaxed")
    measured = [column for column in CHARGES if column in costs.columns]
    sums = ["blamed_ns", "self_ns", "total_ns", "calls", "ops", *measured]
    costs = costs.with_columns(pl.col(sums).cast(pl.Float64), pl.col(_KEYS).fill_null(NONE))
    if step_weights is not None:
        costs = costs.with_columns(pl.col(sums) * at(step_weights, ints(costs, "step"), 0.0))
    costs = share_out(linked, costs, sums)
    costs = costs.with_columns(estimated_ns=pl.col("blamed_ns") * pl.col("share").is_not_null())
    costs = costs.group_by(_KEYS).agg(total([*sums, "estimated_ns"]))
    return _in_words(linked, _figures(linked, costs, measured))


def step_costs(linked: Linked, charges: list[pl.DataFrame]) -> pl.DataFrame:
    """`Reduced.step_costs`."""
    keys = ["step", "owner", "stack", "kind"]
    parts = [
        linked.ops.lazy().filter("recorded").select(*keys, total_ns="blamed_ns"),
        linked.python.lazy().select(*keys, total_ns="dur_ns"),
        pl.LazyFrame(schema={"device_ns": pl.Int64}),
        *(
            rows.lazy().select(*keys, "device_ns")
            for rows in charges
            if {*keys, "device_ns"} <= set(rows.columns)
        ),
    ]
    sums = pl.concat(parts, how="diagonal_relaxed").filter(pl.col("step") >= 0)
    # One stack stands for all those of its line, which keeps a long run's table small.
    numbered = linked.stacks.select("file", "line", stack=pl.int_range(pl.len()))
    first = numbered.select(pl.min("stack").over("file", "line"))
    rows = sums.group_by(keys).agg(pl.sum("total_ns"), total(["device_ns"])).collect()
    rows = rows.with_columns(gather(first, rows["stack"]).fill_null(NONE))
    rows = rows.group_by(keys).agg(pl.sum("total_ns"), total(["device_ns"]))
    rows = share_out(linked, rows, ["total_ns", "device_ns"])
    return rows.select(
        "total_ns",
        "device_ns",
        *_place(linked),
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
    if linked.meta.shapes:
        texts = (linked.text(ops[column]) for column in ("name", "shapes", "values"))
        rows = rows.with_columns(op_flops(ops.select("thread", "start_ns", "dur_ns", *texts)))
        sums.append(total(["flops"]))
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
        rows, above = rows[~same & (above >= 0)], above[~same & (above >= 0)]
    return found


def _python_costs(linked: Linked, extra_keys: list[str]) -> pl.DataFrame:
    keys = ["owner", "stack", "kind", "phase", "region", *extra_keys]
    return linked.python.group_by(keys).agg(blamed_ns=pl.sum("dur_ns"))


def _charged(linked: Linked, rows: pl.DataFrame, extra_keys: list[str]) -> pl.DataFrame:
    defaults = {"owner": linked.loop_thread, "kind": Kind.FORWARD, "phase": Phase.OTHER}
    defaults |= dict.fromkeys(["op", "step", "module", "region", "stack"], NONE)
    rows = rows.with_columns(
        (pl.col(key).fill_null(int(value)) if key in rows.columns else pl.lit(int(value))).alias(
            key
        )
        for key, value in defaults.items()
    )
    if "device_ns" in rows.columns:
        adrift = (pl.col("op") == NONE) & (pl.col("stack") == NONE)
        rows = rows.with_columns(kind=pl.when(adrift).then(int(Kind.UNATTRIBUTED)).otherwise(_KIND))
    named = gather(linked.ops.select("name", "shapes", "op_kind"), rows["op"])
    rows = rows.with_columns(named.select(pl.when(pl.col("op_kind") != NONE).then("name")))
    rows = rows.with_columns(named["shapes"])
    figures = [column for column in CHARGES if column in rows.columns]
    return rows.group_by(*_KEYS, *extra_keys).agg(total(figures))


def _figures(linked: Linked, costs: pl.DataFrame, measured: list[str]) -> pl.DataFrame:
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
        flops=pl.col("flops") if "flops" in measured else figure("flops"),
    )


def _place(linked: Linked) -> list[pl.Expr]:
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


def _in_words(linked: Linked, costs: pl.DataFrame) -> pl.DataFrame:
    holder = gather(linked.modules.select("root", "path"), costs["module"])
    return costs.select(
        *_place(linked),
        *holder.select(pl.all().name.prefix("holder_")),
        *FIGURES,
        loop=pl.col("owner") == linked.loop_thread,
        phase=pl.col("phase").replace_strict(dict(enumerate(PHASES)), return_dtype=pl.String),
        region=linked.text(costs["region"]),
        op=linked.text(costs["name"]),
        shapes=linked.text(costs["shapes"]),
    )
