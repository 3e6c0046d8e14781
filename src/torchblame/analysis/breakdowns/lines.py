"""Each source line's figures, whichever threads ran it, and what they are made of."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.device.limits import is_device_bound
from torchblame.analysis.forest import outermost, with_descendants
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.time.costs import total

PLACE = ["file", "line"]
DEVICE_MS = pl.col("device_ms") + pl.col("device_backward_ms")
HOST_FIGURES = ["op_ms", "backward_ms", "python_ms", "total_ms", "inclusive_ms", "estimated_ms"]

_OTHER = ["other_file", "other_line"]
_IN_LOOP = pl.col("loop") & (pl.col("process") == "main")
_WHERE = (
    pl.when(pl.col("process") == "worker")
    .then(pl.lit("worker"))
    .when("loop")
    .then(pl.lit("loop"))
    .otherwise("thread")
)


@dataclass(frozen=True)
class LineDetails:
    """Each has the `file` and `line` that it belongs to, and `ms`. Costliest first."""

    ops: pl.DataFrame  # name, backward, calls
    shapes: pl.DataFrame  # name, shapes, calls
    kernels: pl.DataFrame  # name, calls
    modules: pl.DataFrame  # name
    threads: pl.DataFrame  # name; only for lines that run beside the loop
    callers: pl.DataFrame  # other_file, other_line
    callees: pl.DataFrame  # other_file, other_line; with the cost of all that is below them


def ranks_by_device(run: Run) -> bool:
    """Whether the GPU limits the step, and its time is known line by line."""
    return run.device is not None and is_device_bound(run)


def limiting_ms(run: Run) -> pl.Expr:
    """Of a row of lines or costs: its time on the GPU where that limits the step, else the host."""
    return DEVICE_MS if ranks_by_device(run) else pl.col("total_ms")


def module_name(modules: pl.DataFrame) -> pl.Expr:
    """Of a row with `root` and `path`. Where `modules` has several models, it says which one."""
    models = modules.filter(pl.col("path") != "")["root"].n_unique()
    path = pl.format("{}.{}", "root", "path") if models > 1 else pl.col("path")
    return pl.when(pl.col("path") == "").then("root").otherwise(path)


def merged_lines(run: Run) -> pl.DataFrame:
    """One row a line, costliest first. `beside` says where it runs, unless only in the loop.

    The `HOST_FIGURES` are the loop's, and `beside_ms` is its time on other threads and in workers.
    `run_ms` is its time in the whole run. A line that no recorded step ran has only that.
    """
    anywhere_ms = pl.coalesce("total_ms", "beside_ms")
    active = (anywhere_ms > 0) | (anywhere_ms.max() == 0)
    sums = [*HOST_FIGURES, "beside_ms", "critical_ms", "device_ms", "device_backward_ms"]
    lines = (
        run.lines.drop_nulls("file")
        .with_columns(
            pl.when(_IN_LOOP).then(pl.col(HOST_FIGURES)),
            beside_ms=pl.when(~_IN_LOOP).then("total_ms"),
            # A helper thread that waits for work has all of the step as its Python time.
            working_ms=pl.col("total_ms") - pl.col("python_ms") * ~pl.col("loop"),
        )
        .group_by(PLACE)
        .agg(
            pl.first("function"),
            total([*sums, "alloc_bytes", "working_ms"]) / run.summary.divisor,
            total(["peak_bytes", "growth_bytes"]),
            beside=_WHERE.filter(active).unique().sort().head(3).str.join(" + "),
        )
        .with_columns(pl.col("beside").replace(["loop", ""], None))
    )
    lines = _with_run_time(run, lines)
    working = pl.col("working_ms")
    order = [DEVICE_MS, working] if ranks_by_device(run) else [working]
    return lines.sort(*order, "inclusive_ms", *PLACE, descending=True, nulls_last=True)


def _with_run_time(run: Run, lines: pl.DataFrame) -> pl.DataFrame:
    if run.budget is None:
        return lines.with_columns(run_ms=pl.lit(None, pl.Float64))
    sampled = run.budget.lines.drop_nulls("file").cast({"line": lines.schema["line"]})
    sums = sampled.group_by(PLACE).agg(pl.first("function"), run_ms=pl.sum("total_ms"))
    both = lines.join(sums, on=PLACE, how="full", coalesce=True)
    return both.with_columns(pl.coalesce("function", "function_right")).drop("function_right")


def time_without_line(run: Run) -> pl.DataFrame:
    """The loop's time, and the kernels, that belong to no line: name, ms, device_ms."""
    rest = run.lines.filter("loop", pl.col("file").is_null(), process="main")
    steps = run.summary.divisor
    return rest.select(name="function", ms=pl.col("total_ms") / steps, device_ms=DEVICE_MS / steps)


def costliest_lines(run: Run, keys: Sequence[str]) -> pl.DataFrame:
    """For each value of these keys of `Run.costs`, the `file` and `line` where it costs most."""
    lines = run.costs.drop_nulls("file").group_by(*keys, *PLACE).agg(ms=limiting_ms(run).sum())
    return lines.sort(-pl.col("ms"), *PLACE).unique(keys, keep="first").drop("ms")


def line_details(run: Run) -> LineDetails:
    costs = run.costs.drop_nulls("file").with_columns(ms=limiting_ms(run))
    ops = costs.drop_nulls("op").with_columns(name="op", ms="self_ms")
    backward = pl.col("backward_ms") + pl.col("device_backward_ms").fill_null(0) > 0
    kernels = ops.clear()
    if run.device:
        kernels = run.device.work.with_columns(ms="total_ms")
    shared = costs.filter((~_IN_LOOP).any().over(PLACE))
    callers = gather(run.stacks.select("caller"), costs["stack"])["caller"]
    calling = gather(run.stacks.select(pl.col(PLACE).name.prefix("other_")), callers)

    def summed(rows: pl.DataFrame, keys: list[str], *counts: str) -> pl.DataFrame:
        figures = pl.col("ms", *counts).sum() / run.summary.divisor
        sums = rows.drop_nulls([*PLACE, *keys]).group_by(*PLACE, *keys).agg(figures)
        return sums.filter(pl.col("ms") > 0).sort(-pl.col("ms").round(9), *keys, *PLACE)

    return LineDetails(
        ops=summed(ops.with_columns(backward=backward), ["name", "backward"], "calls"),
        shapes=summed(ops, ["name", "shapes"], "calls"),
        kernels=summed(kernels, ["name"], "calls"),
        modules=summed(costs.with_columns(name=module_name(run.modules)), ["name"]),
        threads=summed(shared.with_columns(name=_WHERE, ms="total_ms"), ["name"]),
        callers=summed(costs.with_columns(calling), _OTHER),
        callees=summed(_calls(run.stacks, costs), _OTHER),
    )


def _calls(stacks: pl.DataFrame, costs: pl.DataFrame) -> pl.DataFrame:
    """Each call from one line to another, with all that is below it. Recursion counts once."""
    callers: list[int] = stacks["caller"].to_list()
    calls = gather(stacks.select(PLACE), stacks["caller"]).with_columns(
        stacks.select(pl.col(PLACE).name.prefix("other_"))
    )
    own = np.bincount(costs["stack"], costs["ms"].fill_null(0), stacks.height)
    below = with_descendants(callers, own.astype(np.float64))
    edges = calls.rows()
    first = [stack for stack, _ in outermost(callers, lambda stack: [edges[stack]])]
    return calls.with_columns(ms=below)[np.array(first, dtype=np.int64)]
