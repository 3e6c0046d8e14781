"""Says which ranks each collective, send and receive is among: its *channel*.

A channel is `EVERYONE`, a smaller group's name, or for a transfer its group and its two ends.
"""

import contextlib
import json

import polars as pl

from torchblame.analysis.model.stages import Linked
from torchblame.store.schema import NONE

EVERYONE = ""
TRANSFER = "transfer"  # the name of both ends of a send
_IS_TRANSFER = r"^(send|recv)"
# What a call was: `ranks` is the size of its group, and `bytes` that of this rank's input.
DESCRIPTION = {"kind": pl.String, "group": pl.String, "ranks": pl.Int64, "bytes": pl.Int64}


def with_channels(linked: Linked, calls: pl.DataFrame, on_device: bool) -> pl.DataFrame:
    """`calls` are in order, with `step`, `name`, `start_ns`, `end_ns` and `issued_ns`, on the host.

    The channel is null where it can't be known, since a wrong partner gives a wrong wait. The
    columns of `DESCRIPTION` are added too.
    """
    calls = calls.select("step", "name", "start_ns", "end_ns", "issued_ns")
    sizes = _group_sizes(linked)
    smaller = [name for name, size in sizes.items() if size < (linked.meta.world_size or 1)]
    rows = _described(linked, smaller, directed=not on_device)
    found = _by_time(calls, rows) if on_device else _by_order(calls, rows)
    is_transfer = pl.col("kind").str.contains(_IS_TRANSFER).fill_null(False)
    assumed = pl.when(is_transfer).then(None).otherwise(pl.lit(None if smaller else EVERYONE))
    if linked.meta.world_size == 2:  # there is only one to talk to
        other = pl.lit(1 - (linked.meta.rank or 0))
        pair = _pair(linked, pl.lit(EVERYONE), other, not on_device)
        assumed = pl.when(is_transfer).then(pair).otherwise(assumed)
    return found.with_columns(
        channel=pl.coalesce("channel", assumed.cast(pl.String)),
        name=pl.when(is_transfer).then(pl.lit(TRANSFER)).otherwise("name"),
        ranks=pl.col("group").replace_strict(
            sizes, default=None if smaller else linked.meta.world_size, return_dtype=pl.Int64
        ),
    )


def _group_sizes(linked: Linked) -> dict[str, int]:
    sizes = {}
    for name, ranks in linked.table("groups").select("name", "ranks").iter_rows():
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            sizes[name] = len(json.loads(ranks))
    return sizes


def _described(linked: Linked, smaller: list[str], directed: bool) -> pl.DataFrame:
    """The table `collectives` as time_ns, step, kind, group, bytes and channel."""
    rows = linked.table("collectives").sort("time_ns")
    steps = linked.locate(rows.select("time_ns", thread=pl.lit(linked.loop_thread, pl.Int64)))
    rows = rows.with_columns(
        linked.text(rows["group"]), steps["step"], kind=linked.text(rows["name"])
    )
    group = pl.col("group")
    among = (
        pl.when(group.is_in(smaller)).then(group).when(group.is_not_null()).then(pl.lit(EVERYONE))
    )
    pair = pl.when(pl.col("peer") != NONE).then(_pair(linked, among, pl.col("peer"), directed))
    channel = pl.when(pl.col("kind").str.contains(_IS_TRANSFER)).then(pair).otherwise(among)
    # torch's profiler also describes the waits for a collective.
    size = pl.when(pl.col("bytes") != NONE).then("bytes")
    rows = rows.filter(pl.col("kind") != "wait")
    return rows.select("time_ns", "step", "kind", "group", size, channel=channel)


def _pair(linked: Linked, group: pl.Expr, peer: pl.Expr, directed: bool) -> pl.Expr:
    """One kernel may both send and receive, so on a device a pair has no direction."""
    own = pl.lit(linked.meta.rank or 0)
    goes_first = (pl.col("kind") == "send") if directed else (own < peer)
    there, back = (pl.format("{}:{}>{}", group, *ends) for ends in ((own, peer), (peer, own)))
    return pl.when(goes_first).then(there).otherwise(back)


def _by_order(calls: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """A host backend's range may begin long after the call, on a thread of its own."""
    kind = pl.col("name").str.extract(r":(\S*)").str.replace("all_reduce", "allreduce")
    place = [
        pl.int_range(pl.len()).over("step", "kind").alias("place"),
        pl.len().over("step", "kind").alias("alike"),
    ]
    calls = calls.with_columns(kind=kind).with_columns(place)
    keys = ["step", "kind", "place", "alike"]
    return calls.join(rows.with_columns(place), on=keys, how="left", maintain_order="left")


def _by_time(calls: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """In order where a step has a row for each kernel; else each takes the nearest of its step."""
    place = [
        pl.int_range(pl.len()).over("step").alias("place"),
        pl.len().over("step").alias("alike"),
    ]
    calls, rows = calls.sort("issued_ns").with_columns(place), rows.with_columns(place)
    keys = ["step", "place", "alike"]
    in_order = calls.join(rows, on=keys, how="left", maintain_order="left")
    nearest = calls.join_asof(
        rows.drop("place", "alike"),
        left_on="issued_ns",
        right_on="time_ns",
        by="step",
        strategy="nearest",
        check_sortedness=False,
    )
    # A row that is nearest to several kernels has the size of at most one of them.
    nearest = nearest.with_columns(pl.when(pl.col("time_ns").is_unique()).then("bytes"))
    known = in_order["kind"].is_not_null()
    return calls.with_columns(
        pl.when(known).then(in_order[name]).otherwise(nearest[name]).alias(name)
        for name in ("kind", "channel", "group", "bytes")
    )
