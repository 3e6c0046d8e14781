"""Cuts a process down to one stretch of time, so that a window costs no more than its own size."""

import polars as pl

from torchblame.store.schema import SpanKind
from torchblame.store.tables import Process, arrow_schema


def between(process: Process, start_ns: int, end_ns: int) -> Process:
    """The steps that lie within those times, and a worker's batches that overlap them."""
    tables = {name: pl.DataFrame(table) for name, table in process.tables.items()}
    start, end = pl.col("start_ns"), pl.col("start_ns") + pl.col("dur_ns")
    steps = tables["steps"].filter(start >= start_ns, pl.col("end_ns") <= end_ns)
    if process.meta.role == "worker":
        batches = tables["spans"].filter(start <= end_ns, end >= start_ns, kind=int(SpanKind.FETCH))
        if batches.height:
            start_ns, end_ns = batches.select(start.min(), last=end.max()).row(0)
    # A kernel may run long after its step; the ledger's earlier rows give the running total.
    cut = {
        name: tables[name].filter(start < end_ns, end > start_ns)
        for name in ("ops", "samples", "spans", "launches")
    }
    cut["kernels"] = tables["kernels"].filter(end >= start_ns)
    cut["steps"] = steps
    arrow = {name: table.to_arrow().cast(arrow_schema(name)) for name, table in cut.items()}
    return Process(process.meta, process.tables | arrow)
