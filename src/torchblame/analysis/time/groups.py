"""`--by`: costs grouped by one key, or by several."""

from collections.abc import Sequence

import polars as pl

from torchblame.analysis.device.limits import by_limit
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.costs import DEVICE, MEMORY, TIMES
from torchblame.analysis.time.operators import RATES, sum_operators
from torchblame.analysis.time.sums import LINE, MODULE, PLACE, by_cost, sum_rank_costs, whole_counts
from torchblame.errors import TorchblameError

COLUMNS: dict[str, tuple[str, ...]] = {
    "line": LINE,
    "function": ("file", "function", "process"),
    "module": MODULE,
    "op": ("op",),
    "shapes": ("shapes",),
    "phase": ("phase",),
    "kernel": ("kernel",),
    "region": ("region",),
    "stack": ("stack", "process"),
}


def key_columns(by: Sequence[str], depth: int | None = None) -> list[str]:
    """The columns that hold the first `depth` keys."""
    columns = (
        COLUMNS | {"line": PLACE, "function": ("file", "function")} if "kernel" in by else COLUMNS
    )
    return list(dict.fromkeys(column for key in by[:depth] for column in columns[key]))


def group(run: Run, by: Sequence[str], depth: int | None = None) -> pl.DataFrame:
    """One row for each combination of the first `depth` keys. `by` decides which costs count.

    A `module` or a `region` is the innermost one, so the rows add up. With `op` among the keys the
    figures are the operators', and with `kernel` the kernels'.
    """
    keys = key_columns(by, depth)
    if "kernel" in by:
        return _kernels(run, by, keys)

    def counted(costs: pl.DataFrame) -> pl.DataFrame:
        if "stack" in by:
            costs = costs.with_columns(stack=_call_paths(run, costs["stack"]))
        return costs if {"line", "function", "stack"} & set(by) else costs.filter(process="main")

    # A fused kernel's own time is measured; only its split by place is not.
    estimated = (
        ["estimated_ms"] if {"line", "function", "module", "stack"} & set(by[:depth]) else []
    )
    if "op" in by or "shapes" in by:
        rows = sum_operators(counted(run.costs).drop_nulls("op"), keys)
        if "op" not in keys:  # different operators nest, so their totals would count twice
            rows = rows.with_columns(total_ms="self_ms")
        rows = by_limit(rows.filter(pl.col("calls") + pl.col("self_ms") > 0), run.device)
        return rows.select(*keys, "calls", "self_ms", "total_ms", "device_ms", *RATES, *estimated)
    rows = sum_rank_costs(map(counted, run.rank_costs), keys, run.ranks.height)
    return by_limit(rows, run.device).select(*keys, *TIMES, *DEVICE, "ops", *MEMORY, *estimated)


def _kernels(run: Run, by: Sequence[str], keys: list[str]) -> pl.DataFrame:
    if unknown := {"stack", "region", "shapes"} & set(by):
        raise TorchblameError(
            "bad-grouping",
            f"kernels can't be grouped by {min(unknown)}. Combine `kernel` with line, module, op "
            "or phase.",
        )
    if run.device is None:
        figures = {"calls": pl.Int64, "total_ms": pl.Float64}
        return pl.DataFrame(schema={**dict.fromkeys(keys, pl.String), **figures})
    work: pl.DataFrame = run.device.work.rename({"name": "kernel"})
    work = work.filter(pl.col("type").is_in(["compute", "communication"]))
    return by_cost(
        whole_counts(work.group_by(keys).agg(pl.sum("calls", "total_ms"))), "total_ms", keys
    )


def _call_paths(run: Run, stacks: pl.Series) -> pl.Series:
    """The lines worth opening on each stack, outermost first, as `file:line function` a row."""
    frames = run.stacks.select(pl.format("{}:{} {}", *PLACE)).to_series().to_list()
    callers = run.stacks["caller"].to_list()
    paths: dict[int, str] = {}
    for stack in stacks.unique():
        path, above = [], stack
        while above >= 0 and frames[above]:
            path.append(frames[above])
            above = callers[above]
        if path:
            paths[stack] = "\n".join(reversed(path))
    return stacks.replace_strict(paths, default=None, return_dtype=pl.String)
