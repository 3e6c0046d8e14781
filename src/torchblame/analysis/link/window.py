"""Reads one stretch of a process's time, with as much around it as linking it needs.

What is read from around a window gives its events their parents, children and neighbours. It is
not counted, since it lies outside `Linked.windows`.
"""

import functools

import numpy as np
import polars as pl
import pyarrow as pa

from torchblame.analysis.model.intervals import Ints
from torchblame.store.schema import NONE, SpanKind
from torchblame.store.source import EARLIEST_NS, EVENT_TABLES, LATEST_NS, Source, whole
from torchblame.store.tables import Process, arrow_schema, empty_table

_MARGIN_NS = 10_000_000  # several ticks of the sampler
_BLOCK_ROWS = 4096
_START, _END = pl.col("start_ns"), pl.col("start_ns") + pl.col("dur_ns").clip(0)
# The ledger is a running account, so each of its rows is in one window only.
_WITHOUT_MARGIN = ("allocs", "storages")


def rows_between(source: Source, table: str, start_ns: int, end_ns: int) -> pl.DataFrame:
    """The events that touch these times, both included."""
    time = pl.col(EVENT_TABLES[table])
    last = _END if "dur_ns" in arrow_schema(table).names else time
    chunks = source.chunks(table, start_ns, end_ns)
    parts = (pl.DataFrame(chunk).filter(time <= end_ns, last >= start_ns) for chunk in chunks)
    return pl.concat([pl.DataFrame(empty_table(table)), *parts], rechunk=True)


class WindowReader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._kernels, self._launches = (_ByCorrelation(source, t) for t in ("kernels", "launches"))

    def read(self, start_ns: int, end_ns: int) -> Process:
        """For the events that begin from `start_ns` on, and before `end_ns`."""
        source = self._source
        if (start_ns, end_ns) == (EARLIEST_NS, LATEST_NS):
            return whole(source)
        own = _START.is_between(start_ns, end_ns, closed="left")
        first, last = start_ns - _MARGIN_NS, end_ns + _MARGIN_NS
        ops = rows_between(source, "ops", first, last)
        # An operator's own time is known only with all its children.
        if (reach := ops.select(_END.filter(own).max()).item() or last) > last:
            ops, last = rows_between(source, "ops", first, reach), reach
        spans = pl.DataFrame(source.outline.tables["spans"]).filter(last >= _START, first <= _END)
        tables = {"ops": ops, "spans": spans, **self._device(own, first, last)}
        for table in EVENT_TABLES.keys() - tables.keys():
            times = (start_ns, end_ns - 1) if table in _WITHOUT_MARGIN else (first, last)
            tables[table] = rows_between(source, table, *times)
        arrow = {table: _as_arrow(table, rows) for table, rows in tables.items()}
        return Process(source.outline.meta, source.outline.tables | arrow)

    def _device(self, own: pl.Expr, start_ns: int, end_ns: int) -> dict[str, pl.DataFrame]:
        """A kernel belongs with its launch, however late it runs. Those before, beside and after
        it say when the device was idle, and their launches keep them from being counted here."""
        launches = rows_between(self._source, "launches", start_ns, end_ns)
        launched = self._kernels.matching(launches.filter(own)["correlation"])
        first, last = self._kernels.reaching_neighbours(start_ns, end_ns)
        last = max(last, launched.select(_END.max()).item() or last)
        kernels = rows_between(self._source, "kernels", first, last)
        wanted = kernels["correlation"]
        others = self._launches.matching(
            wanted.filter(~wanted.is_in(launches["correlation"].implode()))
        )
        return {
            "launches": pl.concat([launches, others], rechunk=True),
            "kernels": kernels,
            "waits": rows_between(self._source, "waits", start_ns, last),
        }


class _ByCorrelation:
    """Finds a table's rows by `correlation`, which rises with time and so says where to look."""

    def __init__(self, source: Source, table: str) -> None:
        self._source, self._table = source, table

    @functools.cached_property
    def _blocks(self) -> list[Ints]:
        """For each few thousand rows: their lowest and highest id, first start and last end."""
        id = pl.col("correlation")
        ends = [id.filter(id != NONE).min().fill_null(NONE), id.max().alias("highest")]
        ends += [_START.min(), _END.max().alias("end_ns")]
        blocks = [
            rows.select(ends).row(0)
            for chunk in self._source.chunks(self._table, EARLIEST_NS, LATEST_NS)
            for rows in pl.DataFrame(chunk).iter_slices(_BLOCK_ROWS)
        ]
        return list(np.array(blocks, dtype=np.int64).reshape(-1, 4).T)

    def matching(self, ids: pl.Series) -> pl.DataFrame:
        lowest, highest, first, last = self._blocks
        ids = ids.filter(ids != NONE).sort()
        holds = np.searchsorted(ids, highest, "right") > np.searchsorted(ids, lowest)
        times = first[holds].min(initial=LATEST_NS), last[holds].max(initial=EARLIEST_NS)
        wanted = pl.col("correlation").is_in(ids.implode())
        parts = (pl.DataFrame(c).filter(wanted) for c in self._source.chunks(self._table, *times))
        return pl.concat([pl.DataFrame(empty_table(self._table)), *parts])

    def reaching_neighbours(self, start_ns: int, end_ns: int) -> tuple[int, int]:
        """These times, widened until they touch a row on either side where there is one."""
        _, _, first, last = self._blocks
        earlier = np.where(last < start_ns, last, first)
        later = np.where(first > end_ns, first, last)
        return (
            int(max(earlier[earlier < start_ns], default=start_ns)),
            int(min(later[later > end_ns], default=end_ns)),
        )


def between(source: Source, start_ns: int, end_ns: int) -> Process:
    """Only the steps that lie within those times, or the batches that overlap them."""
    outline = source.outline
    spans, steps = (pl.DataFrame(outline.tables[table]) for table in ("spans", "steps"))
    steps = steps.filter(start_ns <= _START, pl.col("end_ns") <= end_ns)
    if outline.meta.role == "worker":
        batches = spans.filter(end_ns >= _START, start_ns <= _END, kind=int(SpanKind.FETCH))
        if batches.height:
            start_ns, end_ns = batches.select(_START.min(), last=_END.max()).row(0)
    tables = WindowReader(source).read(start_ns, end_ns).tables
    cut = {"steps": steps, "spans": spans.filter(end_ns > _START, start_ns < _END)}
    # The ledger's earlier rows give the running total.
    cut |= {table: rows_between(source, table, EARLIEST_NS, end_ns) for table in _WITHOUT_MARGIN}
    return Process(outline.meta, tables | {t: _as_arrow(t, rows) for t, rows in cut.items()})


def _as_arrow(table: str, rows: pl.DataFrame) -> pa.Table:
    arrow, schema = rows.to_arrow(), arrow_schema(table)
    return arrow if arrow.schema == schema else arrow.cast(schema)  # casting is slow to import
