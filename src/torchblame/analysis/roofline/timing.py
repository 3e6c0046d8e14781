"""Sums one window's calls that have a formula, with the time that their work took."""

from enum import IntEnum

import numpy as np
import polars as pl

from torchblame.analysis.device.join import IS_COMPUTE, join_kernels, name_matches, weights_of
from torchblame.analysis.device.limits import on_device
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Ints, at
from torchblame.analysis.model.stages import Kind, Linked, Part
from torchblame.analysis.roofline.holders import find_holders
from torchblame.store.schema import NONE, KernelKind


class Where(IntEnum):
    """Where a call's work was timed. An operator's rate is that of the highest that it has."""

    UNKNOWN = 0
    HOST = 1
    LINK = 2  # a copy between the host and a device, or between devices
    DEVICE = 3


PLACE = ["owner", "stack", "kind", "phase", "region", "in_step", "name"]
INPUTS = ["shapes", "values", "dtypes"]
FACTS = ["where", "device", "tf32", "multiplies"]

_OF_OPS = [key for key in (*PLACE, *INPUTS) if key != "in_step"]
_OF_OPS += ["op_kind", "recorded", "step", "thread", "start_ns", "dur_ns", "blamed_ns"]
_SHAPES = "[["  # how they begin among a process's names
# These show that a tensor is sparse, so that its shape says nothing of the work.
_SPARSE = r"^aten::(_?(values|indices)|_nnz|(c?row|c?col)_indices|sparse_dim)$"
_OVER_A_LINK = r"HtoD|DtoH|PtoP|HtoH"
_TF32 = r"tf32|xf32|tensorop|s1688|nvjet|fmha_cutlass.*sm[89]"
# Work with no formula that MFU would have to count: kernels, and the host's operators.
_MULTIPLYING_KERNEL = (
    r"(?i)gemm|gemv|matmul|nvjet|^Cijk_|xmma|fmha|flash|attn|attention|conv(olve|\dd|_)"
    r"|[dw]grad|fprop|^triton_tem"
)
_FUSED_AROUND = r"^triton_(poi|red|per)_"  # named after the products that they stand next to
_MULTIPLYING_OP = r"^(mkl|mkldnn|onednn|quantized|flash_attn\w*|xformers\w*)::|int4pack_mm"


def time_calls(linked: Linked) -> Part[pl.DataFrame] | None:
    """`PLACE`, `INPUTS` and `FACTS`, with `calls` and `time_ns`, weighed as all sums are.

    Rows with no `name` have the time of the work that has no formula.
    """
    ops = linked.ops
    if ops.is_empty() or not linked.names.str.starts_with(_SHAPES).any():
        return None
    holders = find_holders(ints(ops, "parent"), ints(ops, "name"), linked.names)
    outside = float(linked.meta.role == "main")
    ops = ops[_OF_OPS].with_columns(
        holder=holders,
        row=np.arange(ops.height),
        in_step=pl.col("step") != NONE,
        weight=at(linked.steps["weight"].to_numpy(), ints(ops, "step"), outside),
    )
    sparse = ops["holder"].filter(ops.select(name_matches(linked, _SPARSE)).to_series())
    counts = pl.col("recorded") & (pl.col("op_kind") != NONE) & (pl.col("kind") <= Kind.RECOMPUTE)
    calls = ops.filter(counts, pl.col("holder") == pl.col("row")).with_columns(
        shapes=pl.when(pl.col("row").is_in(sparse.implode())).then(NONE).otherwise("shapes")
    )
    if linked.process.tables["kernels"].num_rows:
        (calls, rest), where = _on_device(linked, calls, holders), Where.DEVICE
    elif on_device(linked.meta):  # the host's time is only that of launching the work
        return Part(_summed(calls.with_columns(time_ns=0), Where.UNKNOWN))
    else:
        calls, where = calls.with_columns(time_ns="dur_ns"), Where.HOST
        rest = ops.filter(counts, holder=NONE).with_columns(
            time_ns="blamed_ns", multiplies=name_matches(linked, _MULTIPLYING_OP)
        )
    rest = rest.drop("name", *INPUTS, strict=False)
    return Part(pl.concat([_summed(calls, where), _summed(rest, where)]))


def _summed(rows: pl.DataFrame, where: Where) -> pl.DataFrame:
    """Keys that the rows lack, `where` too, are added to the sums: each key slows the grouping."""
    keys = [*PLACE, *INPUTS, *FACTS]
    defaults = dict.fromkeys(FACTS, 0) | dict.fromkeys(["name", *INPUTS], NONE)
    defaults["where"] = int(where)
    absent = {key: value for key, value in defaults.items() if key not in rows.columns}
    sums = (
        rows.with_columns(pl.col("time_ns") * pl.col("weight"))
        .group_by([key for key in keys if key not in absent])
        .agg(pl.sum("time_ns"), calls=pl.sum("weight"))
    )
    return sums.with_columns(**absent).select(pl.col(keys).cast(pl.Int64), "time_ns", "calls")


def _on_device(
    linked: Linked, calls: pl.DataFrame, holders: Ints
) -> tuple[pl.DataFrame, pl.DataFrame]:
    kernels = linked.once(join_kernels).filter(~pl.col("comm"))
    is_copy = pl.col("activity") == int(KernelKind.COPY)
    kernels = kernels.with_columns(
        row=at(holders, ints(kernels, "op")),
        time_ns=pl.col("end_ns") - pl.col("start_ns"),
        over_link=is_copy & name_matches(linked, _OVER_A_LINK),
        tf32=name_matches(linked, _TF32),
    )
    launched = kernels.group_by("row").agg(
        # cuDNN runs some convolutions on several streams at once.
        time_ns=pl.min_horizontal(pl.sum("time_ns"), pl.max("end_ns") - pl.min("start_ns")),
        where=pl.when(pl.col("over_link").any()).then(Where.LINK).otherwise(Where.DEVICE),
        tf32=pl.col("tf32").any(),
        device=pl.first("device"),
    )
    calls = calls.join(launched, on="row", how="left", maintain_order="left")
    collected = at(linked.steps["device"].to_numpy(), ints(calls, "step"), True)
    on_host = pl.col("where").is_null() & pl.Series(collected & ~_launches_in(linked, calls))
    calls = calls.with_columns(
        where=pl.when(on_host).then(Where.HOST).otherwise("where").fill_null(Where.UNKNOWN),
        time_ns=pl.when(on_host).then("dur_ns").otherwise("time_ns").fill_null(0),
        tf32=pl.col("tf32").fill_null(False),
        device=pl.col("device").fill_null(NONE),
    )
    rest = kernels.filter("recorded", IS_COMPUTE, pl.col("thread").is_not_null(), row=NONE)
    return calls, rest.with_columns(
        weights_of(linked, rest["step"]),
        region=NONE,
        tf32=False,
        multiplies=name_matches(linked, _MULTIPLYING_KERNEL) & ~name_matches(linked, _FUSED_AROUND),
    )


def _launches_in(linked: Linked, calls: pl.DataFrame) -> np.ndarray:
    """A call whose kernels are missing, as at a trace's end or in a capture, is not the host's."""
    found = np.zeros(calls.height, dtype=bool)
    threads, start = ints(calls, "thread"), ints(calls, "start_ns")
    end = start + ints(calls, "dur_ns")
    for (thread,), launches in linked.table("launches").group_by("thread"):
        times, here = np.sort(ints(launches, "start_ns")), threads == thread
        found[here] = np.searchsorted(times, end[here], "right") > np.searchsorted(
            times, start[here]
        )
    return found
