"""What each group's collectives moved, and how fast, as nccl-tests would put it."""

import polars as pl

from torchblame.analysis.ranks.collectives import MATCH

_SCHEMA = {
    "group": pl.String,
    "ranks": pl.Int64,
    "name": pl.String,
    **dict.fromkeys(["calls", "bytes"], pl.Int64),
    **dict.fromkeys(["total_ms", "bus_bytes_per_s"], pl.Float64),
    "includes_waiting": pl.Boolean,
}
_KIND, _RANKS = pl.col("kind").str.replace_all("_", ""), pl.col("ranks")
_OTHERS = (_RANKS - 1) / _RANKS
# A gather's size is that of its result, and the tables have that of a rank's input.
_SIZE = pl.col("bytes") * pl.when(_KIND.str.contains("gather")).then(_RANKS).otherwise(1)
# The share of the size that crosses each rank's link, however many ranks there are.
_ON_THE_BUS = (
    pl.when(_KIND.str.contains("barrier"))
    .then(None)
    .when(_KIND.str.contains("allreduce"))
    .then(2 * _OTHERS)
    .when(_KIND.str.contains("gather|reducescatter|alltoall"))
    .then(_OTHERS)
    .when(_KIND.str.contains("^(broadcast|reduce|send|recv)"))
    .then(1)
)
# Their sender may be done before anything has arrived, so they take the longest rank's time.
_ONE_SIDED = _KIND.str.contains("^(broadcast|scatter|gather|reduce$|send|recv)")


def find_traffic(calls: pl.DataFrame, matched: pl.DataFrame) -> pl.DataFrame:
    """`Run.collectives`, from all ranks' calls and those of them that `match`.

    A collective's time is that of the rank that came last, since the others also waited in it.
    """
    if calls.is_empty():
        return pl.DataFrame(schema=_SCHEMA)
    keys = ["process", *MATCH]
    length = pl.col("end_ns") - pl.col("start_ns")
    took = pl.when(_ONE_SIDED).then(length.max().over(MATCH)).otherwise(length.min().over(MATCH))
    shared = matched.select(*keys, took_ns=took, seen=pl.len().over(MATCH))
    everyone = (pl.col("seen") >= _RANKS).fill_null(False) & ~_ONE_SIDED
    calls = calls.join(shared, on=keys, how="left").drop_nulls("kind")
    calls = calls.with_columns(
        size=_SIZE,
        bus_bytes=pl.when(_RANKS > 1).then(_SIZE * _ON_THE_BUS),
        ms=pl.col("took_ns").fill_null(length) / 1e6,
        includes_waiting=~everyone,
    )
    members, bus_ms = pl.col("rank").n_unique(), pl.col("ms").filter(pl.col("bus_bytes") >= 0).sum()
    return (
        calls.group_by("group", "ranks", name="kind")
        .agg(
            calls=(pl.len() / members).round().cast(pl.Int64),
            bytes=pl.when(pl.col("size").count() > 0)
            .then(pl.mean("size") * pl.len() / members)
            .round()
            .cast(pl.Int64, strict=False),
            total_ms=pl.sum("ms") / members,
            bus_bytes_per_s=pl.when(bus_ms > 0).then(pl.sum("bus_bytes") * 1e3 / bus_ms),
            includes_waiting=pl.any("includes_waiting"),
        )
        .sort(pl.col("total_ms").round(6), "group", "name", descending=[True, False, False])
    )
