"""`Run.modules`: each module's costs, its children's included."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from torchblame.analysis.model.frames import SCRIPT_MODULE_MARKER
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.time.costs import DEVICE, TIMES
from torchblame.analysis.time.sums import MODULE, sum_costs, whole_counts
from torchblame.analysis.time.tree import ancestors
from torchblame.store.schema import COMPILED_MODULE_MARKER


def enclosing_paths(path: str) -> Iterator[str]:
    """`a.b.c` gives `a.b`, `a` and the root's empty path."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def find_modules(
    costs: pl.DataFrame,
    stacks: pl.DataFrame,
    calls: pl.DataFrame,
    classes: pl.DataFrame,
    ranks: int,
) -> pl.DataFrame:
    """`calls` has `stack` and `calls`; `classes` has `root`, `path` and `class`."""
    costs = costs.filter(pl.col("process") == "main").drop_nulls("root")
    counts = gather(stacks.select(MODULE), calls["stack"]).with_columns(calls["calls"])
    counts = counts.drop_nulls("root").group_by(MODULE).agg(pl.sum("calls"))
    inside = costs.group_by("rank", "stack", *MODULE).agg(
        pl.when(pl.col(pl.Float64).count() > 0).then(pl.col(pl.Float64).sum())
    )
    shares = inside.join(_payers(inside, stacks), on=["stack", *MODULE]).drop(MODULE)
    shares = shares.rename({"payer_root": "root", "payer_path": "path"})
    # A module that was called and did nothing, such as `Identity`, is listed too.
    figures = [column for column, kind in shares.schema.items() if kind == pl.Float64]
    zeros = counts.select(MODULE).join(
        shares.select(pl.min("rank"), pl.col(figures).max().abs() * 0), how="cross"
    )
    rows = sum_costs(pl.concat([shares, zeros], how="diagonal"), MODULE, ranks).drop("calls")
    markers = stacks.filter(
        pl.col("frame_file").is_in([SCRIPT_MODULE_MARKER, COMPILED_MODULE_MARKER])
    )
    scripted = markers.select(MODULE).unique().with_columns(scripted=True)
    for table in (classes, whole_counts(counts), scripted):
        rows = rows.join(table, on=MODULE, how="left", maintain_order="left")
    # Inside a compiled region, a module shows only by its parameters, and it is not free.
    seen = (pl.col("total_ms") > 0) | pl.col("calls").is_not_null() | (pl.col(DEVICE[0]) > 0)
    times = pl.col(*TIMES, *DEVICE, "max_ms", "max_rank")
    rows = rows.with_columns(pl.when(seen).then(times), seen=seen)
    countable = pl.col("seen") & pl.col("scripted").is_null() & (calls.height > 0)
    return rows.select(
        *MODULE,
        "class",
        pl.col("calls").fill_null(pl.when(countable).then(0)),
        (pl.col("op_ms") + pl.col("python_ms")).alias("forward_ms"),
        "backward_ms",
        "recompute_ms",
        "total_ms",
        (pl.col(DEVICE[0]) + pl.col(DEVICE[1])).alias("device_ms"),
        "device_backward_ms",
        "alloc_bytes",
        "peak_bytes",
        "max_ms",
        "max_rank",
    )


def _payers(costs: pl.DataFrame, stacks: pl.DataFrame) -> pl.DataFrame:
    """The modules that each cost counts for, once each.

    They are those on its stack, and their containers that are never called, such as a `ModuleList`.
    A parameter's memory isn't on its owner's stack, and counts for all that contain the owner.
    """
    modules = stacks.select(MODULE)
    above = gather(modules, stacks["parent"])
    enters = modules["root"].is_not_null() & (
        modules["root"].ne_missing(above["root"]) | modules["path"].ne_missing(above["path"])
    )
    pairs = ancestors(stacks, costs["stack"], np.asarray(enters))
    on_stack = gather(modules, pairs["above"]).with_columns(pairs["stack"])
    called = set(on_stack.select(MODULE).iter_rows())
    containers = pl.DataFrame(
        [
            (root, path, outer, outer == path or (root, outer) not in called)
            for root, path in called | set(costs.select(MODULE).iter_rows())
            for outer in (path, *enclosing_paths(path))
        ],
        schema={"root": pl.String, "path": pl.String, "payer_path": pl.String, "free": pl.Boolean},
        orient="row",
    ).with_columns(payer_root="root")

    places = costs.select("stack", *MODULE).unique()
    own = gather(modules, places["stack"])
    ran_there = own["root"].eq_missing(places["root"]) & own["path"].eq_missing(places["path"])
    dynamic = on_stack.join(containers.filter("free"), on=MODULE).drop(MODULE)
    payers = [
        places.filter(ran_there).join(dynamic, on="stack"),
        places.filter(~ran_there).join(containers, on=MODULE),
    ]
    return pl.concat(payers).drop("free").unique()
