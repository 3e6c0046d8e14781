"""The modules as a tree, each with the line that costs most inside it."""

from collections import defaultdict

import polars as pl

from torchblame.analysis.breakdowns.lines import PLACE, limiting_ms, module_name
from torchblame.analysis.forest import ModulePaths
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.sums import MODULE

_LINES = pl.Schema({"root": pl.String, "path": pl.String, "file": pl.String, "line": pl.Int32})


def module_outline(run: Run, limit: int) -> pl.DataFrame:
    """The `limit` costliest of `Run.modules`, parents first, and on each level costliest first.

    `parent` is the row of the innermost one that contains it; `file` and `line` are its costliest.
    """
    sums = pl.col("calls", "forward_ms", "backward_ms", "device_ms", "critical_ms")
    figures, name = sums / run.summary.divisor, module_name(run.modules)
    depth = pl.col("path").str.count_matches(".", literal=True) + (pl.col("path") != "")
    modules = (
        run.modules.head(limit)
        .select(*MODULE, "class", "peak_bytes", figures, full_name=name)
        .join(_costliest_lines(run), on=MODULE, how="left", maintain_order="left")
        .sort(depth, maintain_order=True)
    )
    keys = modules.select(MODULE).rows()
    paths = ModulePaths(keys)
    row_of = {paths.ids[key]: row for row, key in enumerate(keys)}
    above = paths.nearest_above(row_of.__contains__)
    parents = [row_of.get(above[paths.ids[key]]) for key in keys]
    return modules.with_columns(pl.Series("parent", parents, pl.Int64))


def _costliest_lines(run: Run) -> pl.DataFrame:
    costs = run.costs.drop_nulls(["root", "file"])
    sums = costs.group_by(*MODULE, *PLACE).agg(ms=limiting_ms(run).sum())
    paths = ModulePaths(sums.select(MODULE).iter_rows())
    lines: list[dict[tuple[str, int], float]] = [defaultdict(float) for _ in paths.parents]
    for root, path, file, line, ms in sums.iter_rows():
        lines[paths.ids[root, path]][file, line] += ms
    found = []
    for module, id in reversed(paths.ids.items()):
        own = lines.pop()
        found.append((*module, *min((-round(ms, 9), place) for place, ms in own.items())[1]))
        for place, ms in own.items() if paths.parents[id] >= 0 else ():
            lines[paths.parents[id]][place] += ms
    return pl.DataFrame(found, _LINES, orient="row")
