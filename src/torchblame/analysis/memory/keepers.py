"""Matches the variables that were seen to grow with the leaks that they keep."""

import polars as pl

from torchblame.analysis.memory.ledger import Ledger
from torchblame.analysis.model.stages import Outline
from torchblame.store.schema import NONE
from torchblame.store.schema.memory import Growth

KEPT = {"kept_in": pl.String, "kept_file": pl.String, "kept_line": pl.Int32}
_ALIKE = 1.5

Keeper = tuple[str | None, str | None, int | None]  # as `KEPT`
NO_KEEPER: Keeper = None, None, None


def probed_growth(process: Outline) -> pl.DataFrame:
    """The table `growth`, the latest probe first, with lines and with its bytes for each step."""
    rows = process.table("growth").sort("time_ns", descending=True, maintain_order=True)
    sizes = pl.col("bytes", "tensor_bytes").replace(NONE, None) // pl.col("steps").clip(1)
    return process.with_lines(rows).with_columns(sizes, device=process.text(rows["device"]))


def latest_growth(process: Outline) -> pl.DataFrame:
    """Of `probed_growth`: an earlier probe may have seen a cache that has filled since."""
    return probed_growth(process).filter(pl.col("time_ns") == pl.max("time_ns"))


def growth_without_tensors(process: Outline) -> int:
    """The bytes a step that containers gained in the latest probe, if it saw no tensor kept."""
    probed = latest_growth(process)
    then = process.steps.filter(pl.col("end_ns") <= max(probed["time_ns"], default=0)).tail(1)
    keeps_tensors = probed["tensor_bytes"].sum() or Growth.GRAPH in probed["kind"]
    if keeps_tensors or process.stage not in then["stage"]:
        return 0
    return int(probed.filter(kind=Growth.CONTAINER)["bytes"].sum())


def only_keeper(rows: pl.DataFrame) -> Keeper:
    keepers = rows.select("variable", "file", "line").unique()
    return keepers.row(0) if keepers.height == 1 else NO_KEEPER


def alike(size: pl.Expr, growth_bytes: int) -> pl.Expr:
    return size.is_between(growth_bytes / _ALIKE, growth_bytes * _ALIKE)


def with_keepers(ledger: Ledger, leaks: pl.DataFrame) -> pl.DataFrame:
    """Adds `KEPT` to leaks that have their lines."""
    if leaks.is_empty():
        return leaks.hstack(pl.DataFrame(schema=KEPT))
    growth = probed_growth(ledger.process)
    containers = growth.filter(kind=Growth.CONTAINER, device=ledger.device)
    blocks = ledger.blocks.filter("seen", pl.col("address").is_in(containers["address"].implode()))
    made = ledger.process.with_lines(blocks).select(
        "address", "born_ns", "died_ns", made_file="file", made_line="line"
    )
    made = containers.join(made, on="address").filter(
        pl.col("time_ns").is_between("born_ns", "died_ns")
    )
    unmatched = containers.join(made, on="variable", how="anti")
    keepers = []
    for file, line, size in leaks.select("file", "line", "growth_bytes").iter_rows():
        same = made.filter(
            pl.col("made_file").eq_missing(file), pl.col("made_line").eq_missing(line)
        )
        by_size = unmatched.filter(alike(pl.col("tensor_bytes"), size))
        graphs = growth.filter(kind=Growth.GRAPH).head(0 if unmatched.height else growth.height)
        keepers.append(only_keeper(next((r for r in (same, by_size) if r.height), graphs)))
    return leaks.hstack(pl.DataFrame(keepers, KEPT, orient="row"))
