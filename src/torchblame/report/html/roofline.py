"""The page's rates, as `Roofline` and `Collective` in web/src/payload.ts."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.breakdowns.lines import PLACE, costliest_lines, module_name
from torchblame.analysis.model.run import Run
from torchblame.analysis.roofline.results import Roofline
from torchblame.report.html.figures import Row, rounded, rows
from torchblame.report.html.lines import LineIndex

_ROWS = 200  # in each list
_RATES = ("flops_per_s", "bytes_per_s", "intensity", "limited_by", "share_of_peak")


def roofline_lines(run: Run) -> Iterator[tuple[str, int]]:
    """The lines that the view points at."""
    if run.roofline:
        yield from run.roofline.lines.head(_ROWS).select(PLACE).iter_rows()


def roofline_view(run: Run, index: LineIndex) -> Row | None:
    if (roofline := run.roofline) is None:
        return None

    def listed(table: pl.DataFrame, name: pl.Expr, line: pl.Series | None = None) -> list[Row]:
        ms = pl.col("total_ms") / run.summary.divisor
        return rows(table.head(_ROWS).select(*_RATES, ms=ms, name=name, line=line))

    lines, ops = roofline.lines.head(_ROWS), roofline.ops.head(_ROWS)
    costliest = costliest_lines(run, ["op"]).rename({"op": "name"})
    ops = ops.join(costliest, on="name", how="left", maintain_order="left")
    typed = pl.concat_str("name", "dtype", separator=" ", ignore_nulls=True)
    return {
        "peak": _peak(roofline),
        "mfu": rounded(roofline.mfu),
        "flops_per_s": rounded(roofline.flops_per_s),
        "on_device": roofline.on_device,
        "lines": listed(lines, pl.col("function"), index.ids(lines)),
        "modules": listed(roofline.modules, module_name(run.modules)),
        "operators": listed(ops, typed, index.ids(ops)),
    }


def collective_rows(run: Run) -> list[Row]:
    sums = pl.col("calls", "bytes", "total_ms") / run.summary.divisor
    facts = "name", "group", "ranks", "bus_bytes_per_s", "includes_waiting"
    return rows(run.collectives.head(_ROWS).select(*facts, sums).rename({"total_ms": "ms"}))


def _peak(roofline: Roofline) -> Row | None:
    """With a roof for each dtype that the run computes in."""
    if (peak := roofline.peak) is None:
        return None
    roofs: dict[float, Row] = {}
    for dtype in dict.fromkeys([roofline.dtype, *roofline.ops["dtype"].drop_nulls()]):
        if rate := peak.of(dtype):
            roof = {"dtype": dtype or "", "flops_per_s": rate, "main": dtype == roofline.dtype}
            roofs.setdefault(rate, roof)
    return {"name": peak.name, "roofs": list(roofs.values()), "bytes_per_s": peak.bytes_per_s}
