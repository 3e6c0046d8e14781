"""Whether device activity can be collected, and its events as `launches` and `kernels`."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerActivity

from torchblame.record.kineto.clock import Clock
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, KernelKind

Row = tuple[int, ...]

_RUNTIME_PREFIXES = ("cuda", "cu", "hip")
_COPY_PREFIXES = ("Memcpy", "CopyHostTo", "CopyDeviceTo")
_FILL_PREFIXES = ("Memset", "FillBuffer")
_WAITS = ("Stream Sync", "Context Sync", "Event Sync", "Stream Wait Event")


def gpu_in_use() -> bool:
    return torch.cuda.is_initialized()  # type: ignore[no-any-return]


def kineto_would_wake_gpu() -> bool:
    """Kineto asks the driver for its devices, which fixes CUDA_VISIBLE_DEVICES and bars forks."""
    return not gpu_in_use() and _has_gpu(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _has_gpu(_visible: str | None) -> bool:
    # Before CUDA is initialised, torch counts through NVML and not through the driver.
    return torch.cuda._is_compiled() and torch.cuda.device_count() > 0


def prepare_device_collection() -> None:
    if ProfilerActivity.CUDA not in torch._C._autograd._supported_activities():
        raise RuntimeError("this build of torch cannot trace the device")
    # CUPTI crashes CUDA graphs when it is set up a second time, so it is left up, as
    # torch.profiler leaves it.
    os.environ.setdefault("TEARDOWN_CUPTI", "0")
    if "torch._inductor.cudagraph_trees" in sys.modules:
        os.environ.setdefault("DISABLE_CUPTI_LAZY_REINIT", "1")


def is_capturing_graph() -> bool:
    """A synchronisation would then fail, and spoil the capture."""
    return gpu_in_use() and torch.cuda.is_current_stream_capturing()


def wait_for_kernels() -> None:
    """Kineto drops those that end after it has stopped. A fault is the program's to meet."""
    with contextlib.suppress(RuntimeError):
        torch.cuda.synchronize()


def note_device_failure(rows: Rows, cause: object) -> None:
    rows.note(
        "device-failed",
        f"device activity could not be collected ({cause}), so only the host is in this profile. "
        "--no-device stops the attempt.",
        aloud=True,
    )


class DeviceRows(NamedTuple):
    launches: list[Row]
    kernels: list[Row]


def is_host_event(event: Any) -> bool:
    """Whether it is from torch and not from the device's tracer, which has no autograd thread."""
    return bool(event.device_type().name == "CPU" and not _is_launch(event))


def _is_launch(event: Any) -> bool:
    name = event.name()
    # `cudaLaunchKernel` or `cuLaunchKernel`, but not a user's range or operator, `custom`.
    prefix = next((prefix for prefix in _RUNTIME_PREFIXES if name.startswith(prefix)), None)
    return bool(prefix and name[len(prefix) :][:1].isupper() and not event.end_thread_id())


def device_rows(events: Iterable[Any], name: Callable[[str], int], clock: Clock) -> DeviceRows:
    """From Kineto's events, those of the host among them."""
    rows = DeviceRows([], [])
    on_device, ranges = [], set()
    threads = _system_thread_ids()
    for event in events:
        if event.device_type().name != "CPU":
            on_device.append(event)
        elif _is_launch(event):
            thread = threads.get(event.device_resource_id(), event.device_resource_id())
            when = clock(event.start_ns()), event.duration_ns()
            rows.launches.append((thread, name(event.name()), *when, event.correlation_id()))
        else:
            ranges.add(event.name())
    for event in on_device:
        text = event.name()
        # Kineto repeats each `record_function` range on the device. A failed record is stamped 0.
        if text not in ranges and text not in _WAITS and event.start_ns() > 0:
            place = event.device_index(), event.device_resource_id()
            when = clock(event.start_ns()), event.duration_ns()
            rows.kernels.append(
                (*place, _kind(text), name(text), *when, event.correlation_id(), NONE)
            )
    return rows


def _kind(name: str) -> KernelKind:
    if name.startswith(_COPY_PREFIXES):
        return KernelKind.COPY
    return KernelKind.FILL if name.startswith(_FILL_PREFIXES) else KernelKind.KERNEL


def _system_thread_ids() -> dict[int, int]:
    """For a thread that Kineto has not met, CUPTI gives the low half of its `pthread_t`."""
    ids = {}
    for thread in threading.enumerate():
        if thread.ident and thread.native_id:
            low = thread.ident & 0xFFFFFFFF
            ids[low] = ids[low - 2**32] = ids[2**32 - low] = thread.native_id
    return ids
