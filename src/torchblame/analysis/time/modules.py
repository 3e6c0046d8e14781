"""`Run.modules`: each module's costs, its children's included."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from torchblame.analysis.forest import ModulePaths, outermost, with_descendants
from torchblame.analysis.model.frames import SCRIPT_MODULE_MARKER
from torchblame.analysis.model.packed import RankCosts
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.time.costs import DEVICE, TIMES
from torchblame.analysis.time.sums import MODULE, sum_rank_costs, whole_counts
from torchblame.store.schema import COMPILED_MODULE_MARKER


def find_modules(
    costs: pl.DataFrame,
    rank_costs: RankCosts,
    stacks: pl.DataFrame,
    calls: pl.DataFrame,
    classes: pl.DataFrame,
    ranks: int,
) -> pl.DataFrame:
    """`calls` has `stack` and `calls`; `classes` has `root`, `path` and `class`."""
    in_module = (pl.col("process") == "main") & pl.col("root").is_not_null()
    payers = _Payers(costs.filter(in_module), stacks)
    counts = gather(stacks.select(MODULE), calls["stack"]).with_columns(calls["calls"])
    counts = counts.drop_nulls("root").group_by(MODULE).agg(pl.sum("calls"))

    def listed(part: pl.DataFrame) -> pl.DataFrame:
        """With a module that was called and did nothing, such as `Identity`."""
        shares = payers.with_children(part.filter(in_module))
        zeros = shares.select(pl.min("rank"), pl.col(pl.Float64).max().abs() * 0)
        return pl.concat([shares, counts.select(MODULE).join(zeros, how="cross")], how="diagonal")

    rows = sum_rank_costs(map(listed, rank_costs), MODULE, ranks).drop("calls")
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


def with_children(costs: pl.DataFrame, stacks: pl.DataFrame) -> pl.DataFrame:
    """The figures of each rank and module."""
    return _Payers(costs, stacks).with_children(costs)


class _Payers:
    """The modules that each cost counts for, once each.

    They are those on its stack, and their containers that are never called, such as a `ModuleList`.
    A parameter's memory isn't on its owner's stack, and counts for all that contain the owner.
    So the nodes are of two forests: the stacks, and after them the modules by their paths.
    """

    def __init__(self, costs: pl.DataFrame, stacks: pl.DataFrame) -> None:
        places = costs.select("stack", *MODULE).unique(maintain_order=True)
        parents: list[int] = stacks["parent"].to_list()
        known = pl.concat([stacks.select(MODULE), places.select(MODULE)]).drop_nulls("root")
        paths = ModulePaths(known.unique(maintain_order=True).iter_rows())
        self._modules = pl.DataFrame(
            list(paths.ids), dict.fromkeys(MODULE, pl.String), orient="row"
        )
        module_of = [paths.ids.get(module, -1) for module in stacks.select(MODULE).iter_rows()]

        first_path = len(parents)
        owners = ((stack, paths.ids[root, path]) for stack, root, path in places.iter_rows())
        nodes = [s if s >= 0 and module_of[s] == id else first_path + id for s, id in owners]
        self._places = places.with_columns(node=pl.Series(nodes, dtype=pl.Int64))
        self._parents = parents + [first_path + id if id >= 0 else -1 for id in paths.parents]

        has_costs = np.zeros(first_path + 1)
        has_costs[places["stack"].to_numpy()] = 1
        called = {module_of[s] for s in np.flatnonzero(with_descendants(parents, has_costs[:-1]))}
        container = paths.nearest_above(lambda id: id not in called)

        def paying(node: int) -> Iterator[int]:
            if node >= first_path:
                yield node - first_path
                return
            id = module_of[node]
            while id >= 0:
                yield id
                id = container[id]

        self._pairs = np.array(list(outermost(self._parents, paying)), np.int64).reshape(-1, 2)

    def with_children(self, costs: pl.DataFrame) -> pl.DataFrame:
        """Takes any part of the costs, with `rank`."""
        figures = [column for column, kind in costs.schema.items() if kind == pl.Float64]
        costs = costs.join(self._places, on=["stack", *MODULE])
        parts = [costs.select("rank", *MODULE, *figures).clear()]
        for (rank,), rows in costs.group_by("rank"):
            values = rows.select(figures).to_numpy()
            # Beside the sums, how many of their terms were measured: with none, a sum is null.
            terms = np.hstack([np.nan_to_num(values), ~np.isnan(values)])
            sums, measured = np.hsplit(self._totals(rows["node"].to_numpy(), terms), 2)
            table = pl.DataFrame(np.where(measured > 0, sums, np.nan), figures, orient="row")
            table = self._modules.with_columns(table.fill_nan(None)).filter(
                measured.sum(axis=1) > 0
            )
            parts.append(table.select(pl.lit(rank, costs.schema["rank"]).alias("rank"), pl.all()))
        return pl.concat(parts)

    def _totals(self, nodes: NDArray[np.int64], terms: NDArray[np.float64]) -> NDArray[np.float64]:
        """A row for each module, from the `terms` that arose at `nodes`."""
        own = np.zeros((len(self._parents), terms.shape[1]))
        np.add.at(own, nodes, terms)
        totals = np.zeros((self._modules.height, terms.shape[1]))
        node, module = self._pairs.T
        np.add.at(totals, module, with_descendants(self._parents, own)[node])
        return totals
