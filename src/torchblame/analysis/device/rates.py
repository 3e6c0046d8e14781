"""The device time that an operator's FLOPs took."""

import polars as pl

from torchblame.analysis.device.join import BLAME, enclosing
from torchblame.analysis.model.flops import op_flops
from torchblame.analysis.model.stages import Linked
from torchblame.store.schema import NONE


def flop_charges(linked: Linked, kernels: pl.DataFrame, scale: float) -> pl.DataFrame:
    """`flop_device_ns`: each kernel's `device_ns`, on the operator above it that has the count.

    `device_flops` is that count, times `scale` as the time is. Their ratio is the true rate, also
    where only some steps have shapes and only some have kernels.
    """
    ops = linked.ops
    texts = (linked.text(ops[column]) for column in ("name", "shapes", "values"))
    flops = op_flops(ops.select("thread", "start_ns", "dur_ns", *texts))
    counted = flops.is_not_null()
    holders = pl.Series("op", enclosing(linked, kernels["op"], counted.to_numpy()))
    kernels = kernels.with_columns(holders.cast(kernels["op"].dtype)).filter(pl.col("op") != NONE)
    once = flops.gather(kernels["op"]) * kernels["op"].is_first_distinct() * scale
    return kernels.select(*BLAME, flop_device_ns="device_ns", device_flops=once)
