"""Whether device activity can be collected, and its events as `launches` and `kernels`."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerActivity, RecordScope

from torchblame.record.device.kineto.clock import Clock
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, KernelKind

Row = tuple[int, ...]

_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]\w*$")
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")
_USER_SCOPE = RecordScope.USER_SCOPE.value
_MEMORY_EVENTS = ("[memory]", "[OutOfMemory]")
_COPY_PREFIXES = ("Memcpy", "CopyHostTo", "CopyDeviceTo")
_FILL_PREFIXES = ("Memset", "FillBuffer")
_WAITS = ("Stream Sync", "Context Sync", "Event Sync", "Stream Wait Event")


def gpu_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


def kineto_would_wake_gpu() -> bool:
    """Kineto asks the driver for its devices, which fixes CUDA_VISIBLE_DEVICES and bars forks."""
    return not gpu_in_use() and has_gpu()


def has_gpu() -> bool:
    """Without asking the driver."""
    if gpu_in_use():
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda._is_compiled() and not hidden and _has_driver()


@functools.cache
def _has_driver() -> bool:
    return sys.platform != "linux" or any(map(os.path.exists, _DRIVER_FILES))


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
    rows.warn(
        "device-failed",
        f"device activity could not be collected ({cause}), so only the host is in this profile. "
        "--no-device stops the attempt.",
    )


class DeviceRows(NamedTuple):
    launches: list[Row]
    kernels: list[Row]


def is_from_torch(event: Any) -> bool:
    """As opposed to the device's tracer, whose own overhead belongs to no process."""
    if event.name() in _MEMORY_EVENTS:
        return True
    return event.device_type().name == "CPU" and event.device_index() > 0 and not _is_launch(event)


def _is_launch(event: Any) -> bool:
    """By its name, since older versions of torch don't give the activity's type."""
    return bool(_RUNTIME_CALL.match(event.name()) and not event.scope() and event.sequence_nr() < 0)


def device_rows(
    events: Iterable[Any], name: Callable[[str], int], clock: Clock, threads: Mapping[int, int]
) -> DeviceRows:
    """From all of Kineto's events. `threads` has the system's id for each `pthread_t`."""
    rows = DeviceRows([], [])
    on_device, ranges = [], set()
    # For a thread that Kineto has not met, CUPTI gives the low half of its `pthread_t`, signed.
    ids = {(handle + 2**31) % 2**32 - 2**31: thread for handle, thread in threads.items()}
    for event in events:
        if is_from_torch(event):
            if event.scope() == _USER_SCOPE:  # a Triton kernel's operator has its name too
                ranges.add(event.name())
        elif event.start_ns() <= 0:  # a record that CUPTI could not complete
            continue
        elif event.device_type().name != "CPU":
            on_device.append(event)
        elif _is_launch(event):
            thread = ids.get(event.device_resource_id(), event.device_resource_id())
            when = clock(event.start_ns()), event.duration_ns()
            rows.launches.append((thread, name(event.name()), *when, event.correlation_id()))
    for event in on_device:
        text = event.name()
        # Kineto repeats each `record_function` range on the device.
        if text not in ranges and text not in _WAITS:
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
