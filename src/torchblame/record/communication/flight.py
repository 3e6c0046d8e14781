"""Reads torch's flight recorder, which notes every collective, whoever issues it.

It is on by default in recent versions of torch, and keeps the last 2,000 of each backend.
"""

import contextlib
import math
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchblame.record.device import devices, graphs
from torchblame.record.hooking.shield import pass_on
from torchblame.store.heartbeat import Frame

_ITEM_BYTES = {
    **dict.fromkeys(("Bool", "Byte", "Char"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short", "UInt16"), 2),
    **dict.fromkeys(("Float", "Int", "UInt32", "ComplexHalf"), 4),
    **dict.fromkeys(("Double", "Long", "UInt64", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}


class Entry(NamedTuple):
    backend: str
    group: str
    sequence: int
    name: str
    bytes: int | None
    wall_ns: int  # when it was issued
    thread: str  # its `threading.get_ident()`
    done: bool
    frames: list[dict[str, Any]]  # innermost first

    @property
    def stack(self) -> list[Frame]:
        return [Frame(f["filename"], f["line"], f["name"], 0) for f in reversed(self.frames)]


def read_entries(with_stacks: bool) -> list[Entry] | None:
    """Oldest first in each group. None during a graph's capture, which a reading would spoil."""
    try:
        return _read(with_stacks)
    except Exception as error:  # it is private to torch, and the rest of a recording can do without
        pass_on(error)
        return []


def _read(with_stacks: bool) -> list[Entry] | None:
    c10d: Any = torch._C._distributed_c10d
    dumps = []
    if hasattr(c10d, "_dump_fr_trace"):
        dumps.append(c10d._dump_fr_trace(True, with_stacks, False))
    if hasattr(c10d, "_dump_nccl_trace") and devices.cuda_is_awake():
        with graphs.no_new_capture:
            if graphs.is_capturing_through_torch():
                return None
            with _on_a_used_device() as found:
                if found:
                    dumps.append(c10d._dump_nccl_trace(True, with_stacks, False))
    return [
        _entry(fields)
        for dump in dumps
        for fields in pickle.loads(dump).get("entries", ())
        if "collective_seq_id" in fields and not fields.get("is_p2p")
    ]


@contextlib.contextmanager
def _on_a_used_device() -> Iterator[bool]:
    """The dump queries events, which on a new thread would make a context on cuda:0."""
    used = devices.gpus_in_use()
    with torch.cuda.device(used[0]) if used else contextlib.nullcontext():
        yield bool(used)


def _entry(fields: dict[str, Any]) -> Entry:
    backend, _, name = fields["profiling_name"].partition(":")
    return Entry(
        backend,
        fields["process_group"][0],
        fields["collective_seq_id"],
        name.split(" ")[0].replace("all_reduce", "allreduce"),
        _bytes(fields["input_sizes"], fields.get("input_dtypes", [])),
        fields["time_created_ns"],
        fields.get("thread_id", ""),
        # A host backend has no events to complete, and NCCL also retires what has timed out.
        fields["state"] == "completed" if backend == "nccl" else fields["retired"],
        fields.get("frames", []),
    )


def _bytes(shapes: list[list[int]], dtypes: list[str]) -> int | None:
    sizes = [1 if name.startswith("Float8") else _ITEM_BYTES.get(name, 0) for name in dtypes]
    if len(sizes) != len(shapes) or not all(sizes):
        return None
    return sum(math.prod(shape) * size for shape, size in zip(shapes, sizes, strict=True))
