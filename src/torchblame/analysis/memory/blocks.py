"""Pairs the ledger's allocations and frees into blocks, each with a lifetime and a role."""

import polars as pl

from torchblame.analysis.model import Linked
from torchblame.store.schema import NONE

ALWAYS, NEVER = -(2**62), 2**62


def is_whole(linked: Linked, device: str) -> bool:
    """Whether the ledger knows this device's lifetimes between windows too."""
    return linked.meta.ledger == "whole" and device == "cpu"


def window_edges(linked: Linked, device: str) -> pl.Series:
    """The times, in order, at which the ledger loses sight of the device's blocks."""
    inner: list[int] = []
    if not is_whole(linked, device):
        steps = linked.steps.with_row_index("row").filter("observed")
        # A trace lists no unobserved steps, so there the numbers jump.
        apart = (pl.col("row").diff() > 1) | (
            (pl.col("step").diff() > 1) & (pl.col("stage") == pl.col("stage").shift())
        )
        left = pl.col("end_ns").shift()
        middle = left + (pl.col("start_ns") - left) // 2
        inner = steps.select(middle.filter(apart)).to_series().to_list()
    return pl.Series([ALWAYS, *inner, NEVER], dtype=pl.Int64)


def in_order(allocs: pl.DataFrame) -> pl.DataFrame:
    """Sort by time, and move apart events that a coarse clock gave the same one."""
    position = pl.int_range(pl.len(), dtype=pl.Int64)
    return allocs.sort("time_ns", maintain_order=True).with_columns(
        (pl.col("time_ns") - position).cum_max() + position
    )


def make_blocks(allocs: pl.DataFrame, storages: pl.DataFrame, edges: pl.Series) -> pl.DataFrame:
    """One device's blocks, from its `in_order` ledger. Each lives over [born_ns, died_ns).

    `seen` is false for a block whose allocation is not in the ledger: it is known by its free or
    by a census. `freed` is false where `died_ns` is only the end of what is known.
    """
    blocks = _pair(_in_windows(allocs.filter(pl.col("bytes") != 0), edges)).with_row_index("block")
    census = _in_windows(storages.filter(pl.col("bytes") > 0), edges).sort("time_ns")
    census = census.join_asof(
        blocks.select("block", "address", "born_ns", "died_ns").sort("born_ns"),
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
        pl.col("thread", "stack", "role", "module").fill_null(NONE)
    )


def _in_windows(rows: pl.DataFrame, edges: pl.Series) -> pl.DataFrame:
    after = edges.search_sorted(rows["time_ns"], side="right").clip(1, len(edges) - 1)
    return rows.with_columns(from_ns=edges.gather(after - 1), to_ns=edges.gather(after))


def _pair(events: pl.DataFrame) -> pl.DataFrame:
    size, time = pl.col("bytes").abs(), pl.col("time_ns")
    taken = pl.col("bytes") > 0
    unaddressed = pl.col("address") == NONE
    # With no addresses (traces of 2021), a free is taken to undo the last allocation of its size.
    slot = pl.col("bytes").sign().cum_sum().over("from_ns", size) + (~taken).cast(pl.Int64)
    events = (
        events.with_columns(
            size=pl.when(unaddressed).then(size).otherwise(0),
            slot=pl.when(unaddressed).then(slot).otherwise(0) if _lacks_addresses(events) else 0,
        )
        .sort("from_ns", "address", "size", "slot", "time_ns")
        .with_columns(place=pl.struct("from_ns", "address", "size", "slot").rle_id())
    )
    has_next = (pl.col("place") == pl.col("place").shift(-1)).fill_null(False)
    has_previous = (pl.col("place") == pl.col("place").shift()).fill_null(False)
    return (
        events.with_columns(
            seen=taken,
            born_ns=pl.when(taken)
            .then(time)
            .when(has_previous)
            .then(time.shift())
            .otherwise("from_ns"),
            # An address that is allocated again was freed out of sight.
            died_ns=pl.when(~taken)
            .then(time)
            .when(has_next)
            .then(time.shift(-1))
            .otherwise("to_ns"),
            freed=~taken | has_next,
            paired=~taken & has_previous & taken.shift(),
        )
        .filter(~pl.col("paired"))
        .select(
            "address",
            size,
            "born_ns",
            "died_ns",
            "seen",
            "freed",
            pl.when("seen").then(pl.col("thread", "stack")).name.keep(),
        )
    )


def _lacks_addresses(events: pl.DataFrame) -> bool:
    return bool((events["address"] == NONE).any())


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
