"""Pairs the ledger's allocations and frees into blocks, each with a lifetime and a role."""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Ints, at
from torchblame.store.schema import NONE

ALWAYS, NEVER = -(2**62), 2**62
# Who made a block: the blame columns, `with_operators`. Null where no line did.
BLAME = ["stack", "owner", "kind", "phase", "step", "recorded", "name", "shapes"]


def in_order(allocs: pl.DataFrame) -> pl.DataFrame:
    """Sort by time, and move apart events that a coarse clock gave the same one."""
    if not allocs["time_ns"].is_sorted():
        allocs = allocs.sort("time_ns", maintain_order=True)
    position = pl.int_range(pl.len(), dtype=pl.Int64)
    return allocs.with_columns((pl.col("time_ns") - position).cum_max() + position)


def make_blocks(allocs: pl.DataFrame, storages: pl.DataFrame, edges: pl.Series) -> pl.DataFrame:
    """One device's blocks, from its `in_order` ledger. Each lives over [born_ns, died_ns).

    `seen` is false for a block whose allocation is not in the ledger: it is known by its free or
    by a census. `freed` is false where `died_ns` is only the end of what is known.
    """
    blocks = _pair(allocs.filter(pl.col("bytes") != 0), edges).with_row_index("block")
    census = storages.filter(pl.col("bytes") > 0).sort("time_ns")
    from_ns, to_ns = window_of(census, edges)
    listed = blocks.filter(pl.col("address").is_in(census["address"].unique().implode()))
    census = census.with_columns(from_ns=from_ns, to_ns=to_ns)
    census = census.join_asof(
        listed.select("block", "address", "born_ns", "died_ns").sort("born_ns"),
        left_on="time_ns",
        right_on="born_ns",
        by="address",
        check_sortedness=False,
    ).with_columns(
        in_ledger=(pl.col("time_ns") < pl.col("died_ns")).fill_null(False),
        first_census=pl.col("time_ns").min().over("from_ns"),
        last_census=pl.col("time_ns").max().over("from_ns"),
    )
    # Tied weights and flat buffers list one storage several times.
    label = [pl.col("role").min(), pl.col("module").sort_by("role", "module").first()]
    labels = census.filter("in_ledger").group_by("block").agg(label)
    first, last = pl.col("time_ns").min(), pl.col("time_ns").max()
    outside = (
        census.filter(~pl.col("in_ledger"))
        .group_by("from_ns", "address", "bytes")
        .agg(
            *label,
            born_ns=pl.when(first == pl.first("first_census"))
            .then(pl.first("from_ns"))
            .otherwise(first),
            died_ns=pl.when(last == pl.first("last_census"))
            .then(pl.first("to_ns"))
            .otherwise(last + 1),
        )
        .with_columns(seen=False, freed=False)
        .drop("from_ns")
    )
    labelled = blocks.join(labels, on="block", how="left", maintain_order="left").drop("block")
    return pl.concat([labelled, outside.sort("address")], how="diagonal_relaxed").with_columns(
        pl.col("stack", "role", "module").fill_null(NONE)
    )


def window_edges(steps: pl.DataFrame) -> pl.Series:
    """The times, in order, at which a ledger of these steps' windows loses sight of its blocks."""
    # A trace lists no unobserved steps, so there the numbers jump.
    apart = (pl.col("row").diff() > 1) | (
        (pl.col("step").diff() > 1) & (pl.col("stage") == pl.col("stage").shift())
    )
    left = pl.col("end_ns").shift()
    middle = left + (pl.col("start_ns") - left) // 2
    inner = steps.with_row_index("row").filter("observed").select(middle.filter(apart))
    return pl.Series([ALWAYS, *inner.to_series(), NEVER], dtype=pl.Int64)


def window_of(rows: pl.DataFrame, edges: pl.Series) -> tuple[Ints, Ints]:
    """The edges before and after each row."""
    known = edges.to_numpy()
    window = np.searchsorted(known[1:-1], ints(rows, "time_ns"), "right")
    return known[window], known[window + 1]


def _pair(events: pl.DataFrame, edges: pl.Series) -> pl.DataFrame:
    time, size = ints(events, "time_ns"), ints(events, "bytes")
    from_ns, to_ns = window_of(events, edges)
    previous, following = neighbours(events, from_ns)
    starts_block = (size > 0) | (at(size, previous) < 0)
    time_before = np.where(previous >= 0, time[previous], from_ns)[starts_block]
    # An address that is allocated again was freed out of sight.
    time_after = np.where(following >= 0, time[following], to_ns)[starts_block]
    seen, time = size[starts_block] > 0, time[starts_block]
    return (
        events.filter(starts_block)
        .with_columns(
            seen=seen,
            born_ns=np.where(seen, time, time_before),
            died_ns=np.where(seen, time_after, time),
            freed=~seen | (following[starts_block] >= 0),
        )
        .select(
            *("address", "seen", "born_ns", "died_ns", "freed"),
            pl.col("bytes").abs(),
            *BLAME,
        )
    )


def neighbours(events: pl.DataFrame, window: Ints) -> tuple[Ints, Ints]:
    """The rows before and after each event at the same place, within its window."""
    place = _places(events, window)
    order = np.argsort(place, kind="stable")
    earlier, later = order[:-1], order[1:]
    adjacent = (place[earlier] == place[later]) & (window[earlier] == window[later])
    previous, following = np.full(len(place), NONE), np.full(len(place), NONE)
    previous[later[adjacent]], following[earlier[adjacent]] = earlier[adjacent], later[adjacent]
    return previous, following


def _places(events: pl.DataFrame, window: Ints) -> Ints:
    """The addresses. With none (traces of 2021), a free undoes the last allocation of its size."""
    if not (events["address"] == NONE).any():
        return ints(events, "address")
    size = pl.col("bytes").abs()
    depth = pl.col("bytes").sign().cum_sum().over("window", size) + (pl.col("bytes") < 0)
    made_up = -pl.struct(size, depth=depth).rank("dense").cast(pl.Int64)
    place = pl.when(pl.col("address") == NONE).then(made_up).otherwise("address")
    return ints(events.with_columns(window=window).select(place=place), "place")


def live_curve(blocks: pl.DataFrame, totals: pl.DataFrame) -> pl.DataFrame:
    """`time_ns` and `bytes` after each change. The allocator's `totals` hold where they exist."""
    changes = pl.concat(
        [
            blocks.select("bytes", time_ns="born_ns"),
            blocks.select(-pl.col("bytes"), time_ns="died_ns"),
            # Totals also tell what was live before the first event.
            pl.DataFrame({"bytes": [0], "time_ns": [ALWAYS]}).head(totals.height),
        ]
    )
    curve = (
        changes.filter(pl.col("time_ns") < NEVER)
        .sort("time_ns")
        .select("time_ns", pl.col("bytes").cum_sum())
        .filter((pl.col("time_ns") != pl.col("time_ns").shift(-1)).fill_null(True))
    )
    if totals.is_empty():
        return curve
    # What the allocator holds beyond the ledger is older than the window or another thread's.
    unknown = (pl.col("total_bytes") - pl.col("bytes")).clip(0).backward_fill().forward_fill()
    return curve.join(
        totals.select("time_ns", "total_bytes"), on="time_ns", how="left", maintain_order="left"
    ).select("time_ns", bytes=pl.col("bytes") + unknown.fill_null(0))


def live_at(curve: pl.DataFrame, times: pl.Series) -> pl.Series:
    changes_before = curve["time_ns"].search_sorted(times, side="right")
    return pl.concat([pl.Series("bytes", [0], pl.Int64), curve["bytes"]]).gather(changes_before)
