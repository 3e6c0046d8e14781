"""Thins each window's ledger to what the whole process's account needs.

Most blocks are transient: made and freed within one step. Those are charged to their lines here and
dropped, and only the moment at which each step held the most is kept. The few steps whose blocks
turn out to matter, such as the peak's, are read again.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.blocks import BLAME, in_order, neighbours, window_edges, window_of
from torchblame.analysis.memory.fragmentation import forced_growth
from torchblame.analysis.model.intervals import Flags, Ints, at
from torchblame.analysis.model.stages import Linked, Outline
from torchblame.store.schema import NONE
from torchblame.store.source import EARLIEST_NS, LATEST_NS


@dataclass(frozen=True)
class Thinned:
    """One device's ledger, in a window or in all of them."""

    allocs: pl.DataFrame  # `located`, less the transient blocks
    storages: pl.DataFrame  # less what only repeats
    # For each step that had transient blocks, or part of one or time between two, from start_ns to
    # end_ns: a time_ns at which memory was highest, those blocks' bytes then, and total_bytes.
    highs: pl.DataFrame
    reserved_bytes: int
    forced_growth: pl.DataFrame  # see `fragmentation`


class _LiveAddresses(dict[str, Ints]):
    """By device: where earlier windows left a block that they didn't see freed."""


def device_rows(process: Outline, table: str, device: str) -> pl.DataFrame:
    ids = (process.names == device).fill_null(False).arg_true().to_list()
    return process.table(table).filter(pl.col("device").is_in(ids)).drop("device")


def is_whole(process: Outline, device: str) -> bool:
    """Whether lifetimes are known between observed steps too."""
    return process.meta.ledger == "whole" and device == "cpu"


def located(linked: Linked, device: str) -> pl.DataFrame:
    """The window's ledger `in_order`, with `BLAME` on the blocks that a line made."""
    allocs = in_order(device_rows(linked, "allocs", device))
    made = pl.col("bytes") > 0
    if linked.meta.ledger == "whole":
        # Blocks older than the recorder enter the ledger at its start; no line then made them.
        made &= (pl.col("stack") != NONE) | (pl.col("time_ns") >= linked.first_op_ns)
    mask = allocs.select(made).to_series()
    blamed = linked.with_operators(
        linked.locate(allocs.select("thread", "time_ns", "stack").filter(mask))
    )
    row = pl.when(mask).then(mask.cum_sum().cast(pl.Int64) - 1)
    return allocs.drop("thread", "stack").with_columns(blamed.select(pl.col(BLAME).gather(row)))


def thin(linked: Linked, device: str) -> tuple[Thinned, pl.DataFrame]:
    """What is kept, and the allocations of the transient blocks."""
    allocs, storages = located(linked, device), device_rows(linked, "storages", device)
    reserved = int(ints(allocs, "reserved_bytes").max(initial=NONE))
    forced, allocs = forced_growth(allocs), allocs.drop("reserved_bytes")
    time, edges = ints(allocs, "time_ns"), _step_edges(linked)
    transient = np.zeros(len(time), dtype=bool)
    only_window = (linked.start_ns, linked.end_ns) == (EARLIEST_NS, LATEST_NS)
    if not only_window and NONE not in allocs["address"]:
        sight = window_edges(linked.steps.clear() if is_whole(linked, device) else linked.steps)
        storages, listed = _without_repeats(storages, allocs, sight)
        transient = _transient(linked, device, allocs, np.union1d(edges, sight), listed)
    thinned = Thinned(
        allocs.filter(~transient), storages, _highs(allocs, transient, edges), reserved, forced
    )
    return thinned, allocs.filter(transient, pl.col("bytes") > 0)


def joined(windows: list[Thinned]) -> Thinned:
    return Thinned(
        in_order(pl.concat(window.allocs for window in windows)),
        pl.concat(window.storages for window in windows),
        pl.concat(window.highs for window in windows),
        max(window.reserved_bytes for window in windows),
        pl.concat(window.forced_growth for window in windows),
    )


def _step_edges(linked: Linked) -> Ints:
    failed = linked.table("steps").filter(found_by="error")
    edges = [ints(steps, e) for steps in (linked.steps, failed) for e in ("start_ns", "end_ns")]
    ends = linked.start_ns, linked.end_ns
    return np.unique(np.concatenate([ends, *edges]).clip(*ends))


def _transient(
    linked: Linked, device: str, allocs: pl.DataFrame, edges: Ints, listed: Ints
) -> Flags:
    """Pairs whose removal leaves every other block's lifetime as it is."""
    time, size, address = (ints(allocs, column) for column in ("time_ns", "bytes", "address"))
    previous, following = neighbours(allocs, np.zeros_like(time))
    live = linked.carried[_LiveAddresses]
    before = live.get(device, address[:0])
    live[device] = np.r_[np.setdiff1d(before, address), address[(size > 0) & (following < 0)]]

    made = np.flatnonzero((size > 0) & (following >= 0))
    freed = following[made]
    # An allocation also ends a block whose free was not seen, and a free starts an unseen one.
    takes_over = np.where(
        previous[made] < 0, np.isin(address[made], before), size[previous[made]] > 0
    )
    plain = (size[freed] == -size[made]) & ~takes_over & (at(size, following[freed], 1) > 0)
    plain &= np.searchsorted(edges, time[made]) == np.searchsorted(edges, time[freed], "right")
    plain &= ~np.isin(made, listed)
    transient = np.zeros(len(time), dtype=bool)
    transient[made[plain]] = transient[freed[plain]] = True
    return transient


def _without_repeats(
    storages: pl.DataFrame, allocs: pl.DataFrame, sight: pl.Series
) -> tuple[pl.DataFrame, Ints]:
    """The first and last census of each storage, and the rows of `allocs` that those are of."""
    events = allocs.select("address", "time_ns").with_row_index("event")
    events = events.filter(pl.col("address").is_in(storages["address"].unique().implode()))
    rows = storages.sort("time_ns").join_asof(
        events, on="time_ns", by="address", check_sortedness=False
    )
    same = pl.struct(pl.exclude("time_ns"))
    rows = rows.with_columns(sight=window_of(rows, sight)[0])
    rows = rows.filter(same.is_first_distinct() | same.is_last_distinct())
    return rows.select(storages.columns), ints(rows.drop_nulls("event"), "event")


def _highs(allocs: pl.DataFrame, transient: Flags, edges: Ints) -> pl.DataFrame:
    time, size, total = (ints(allocs, column) for column in ("time_ns", "bytes", "total_bytes"))
    firsts = np.searchsorted(time, edges)
    dropped = np.r_[0, np.cumsum(transient)][firsts]
    level, passing = np.cumsum(size), np.cumsum(size * transient)
    rows = []
    for part in np.flatnonzero(np.diff(dropped)).tolist():
        first, last = firsts[part : part + 2]
        for row in {first + level[first:last].argmax(), first + total[first:last].argmax()}:
            rows.append((edges[part], edges[part + 1], time[row], passing[row], total[row]))
    columns = ["start_ns", "end_ns", "time_ns", "bytes", "total_bytes"]
    return pl.DataFrame(np.array(rows, dtype=np.int64).reshape(-1, 5), columns, orient="row")
