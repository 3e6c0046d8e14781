"""How much memory was live after each allocation and free."""

import polars as pl

from torchblame.analysis.model.stages import Linked
from torchblame.store.schema import NONE


class _Earlier:
    live_bytes = 0  # in the CPU's ledger when the previous window ended


def running_totals(linked: Linked) -> pl.DataFrame:
    """`allocs` in time order, with the device as `text`, and its `live` and `reserved` bytes.

    Call it once for each window, in order.
    """
    allocs = linked.table("allocs").sort("time_ns", maintain_order=True)
    allocs = allocs.with_columns(text=linked.text(allocs["device"]).fill_null("cpu"))
    summed = (pl.col("text") == "cpu") & (linked.meta.ledger == "whole")
    earlier = linked.carried[_Earlier]
    live = pl.col("bytes").cum_sum().over("device") + earlier.live_bytes
    earlier.live_bytes += int(allocs.filter(summed)["bytes"].sum())
    total, reserved = (
        pl.col(name).replace(NONE, None) for name in ("total_bytes", "reserved_bytes")
    )
    return allocs.with_columns(
        live=pl.when(summed).then(live).otherwise(total),
        reserved=reserved.fill_null(pl.when(summed).then(0)),
    )
