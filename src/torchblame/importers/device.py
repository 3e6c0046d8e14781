"""What a trace says of its devices beside their kernels: which they are, and their pace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from torchblame.importers.parsing.events import Header
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.store.schema import NONE, OpKind

_START = pl.col("start_ns")
# Operators that exist only for a GPU.
_GPU_OPS = (
    *("aten::cudnn_", "aten::_cudnn_", "aten::miopen_", "aten::record_stream", "nccl:"),
    *("aten::_flash_attention_", "aten::_efficient_attention_"),
)


def used_devices(
    frames: dict[str, pl.DataFrame], header: Header, words: Vocabulary
) -> dict[str, str]:
    """`ProcessMeta.devices`. Work may have run on a device that was not traced."""
    if frames["kernels"].height:
        numbers = frames["kernels"]["device"].unique().sort()
        return {f"cuda:{number}": header.device_name(number) for number in numbers}
    names = list(words.names)
    holders = sorted({names[name] for name in frames["allocs"]["device"].unique()} - {"cpu"})
    if holders:
        return {name: header.device_name(int(name.partition(":")[2])) for name in holders}
    launched = any("Launch" in names[name] for name in frames["launches"]["name"].unique())
    on_gpu = launched or any(name.startswith(_GPU_OPS) for name in names)
    # The header lists the machine's GPUs, also for a program that uses none.
    on_gpu |= bool(header.device_name(0)) and _backward_has_own_thread(frames["ops"])
    return {"cuda": header.device_name(0)} if on_gpu else {}


def _backward_has_own_thread(ops: pl.DataFrame) -> bool:
    """Autograd runs a CPU's nodes on the calling thread, and each device's on another."""
    nodes = ops.filter(kind=int(OpKind.BACKWARD_NODE))["thread"].unique()
    forward = ops.filter(pl.col("seq_count") > 0)["thread"].head(1)
    return bool(len(forward)) and not set(nodes) <= set(forward)


def with_handover(
    kernels: pl.DataFrame, launches: pl.DataFrame, window: tuple[int, int]
) -> pl.DataFrame:
    """One window's kernels: `device`, `end_ns`, and `given_ns`, when the host handed each over.

    Correlation ids count up, so a kernel whose launch is missing came after the call with the
    next lower id, or before the window if there is none.
    """
    start, end = window
    calls = launches.filter(_START.is_between(start, end), pl.col("correlation") != NONE)
    calls = calls.select("correlation", "start_ns").sort("correlation")
    kernels = kernels.select("device", "correlation", "start_ns", end_ns=_START + pl.col("dur_ns"))
    # One that outlasts the window is mistimed. With no calls at all, there is no telling.
    kernels = kernels.filter(start <= _START, pl.col("end_ns") <= end, calls.height > 0)
    ids, started = kernels["correlation"].to_numpy(), kernels["start_ns"].to_numpy()
    earlier = np.searchsorted(calls["correlation"].to_numpy(), ids, "right")
    given = np.r_[start - 1, calls["start_ns"].to_numpy()][earlier]
    given = np.where(ids == NONE, started, np.minimum(given, started))
    return kernels.select("device", "end_ns").with_columns(given_ns=given)


def step_device_rows(handed: pl.DataFrame, ends: Sequence[int]) -> list[tuple[Any, ...]]:
    """For each of these moments, when each device had finished all that it was given before."""
    times, rows = np.array(ends, np.int64), []
    for (device,), kernels in handed.sort("device", "given_ns").group_by(
        "device", maintain_order=True
    ):
        reached = np.r_[np.iinfo(np.int64).min, kernels["end_ns"].cum_max().to_numpy()]
        done = np.maximum(reached[np.searchsorted(kernels["given_ns"].to_numpy(), times)], times)
        rows += [(time, device, ns) for time, ns in zip(ends, done.tolist(), strict=True)]
    return rows
