"""Turns the device's events, as Kineto gives them, into rows."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch._C._profiler import RecordScope

from torchblame.record.device.kineto.clock import Clock
from torchblame.store.schema import NONE, KernelKind, WaitKind

Row = tuple[int, ...]

_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]\w*$")
_EVENT_REACHED = "cudaEvent"  # torch logs a warning when asked for the device of such a record
_WHOLE_NUMBER = re.compile(r'"(\w+)": (-?\d+)(?:,|\s*$)')
_USER_SCOPE = RecordScope.USER_SCOPE.value
_MEMORY_EVENTS = ("[memory]", "[OutOfMemory]")
_COPY_PREFIXES = ("Memcpy", "CopyHostTo", "CopyDeviceTo")
_FILL_PREFIXES = ("Memset", "FillBuffer")
_WAITS = {
    "Stream Wait Event": WaitKind.STREAM_FOR_EVENT,
    "Event Sync": WaitKind.HOST_FOR_EVENT,
    "Stream Sync": WaitKind.HOST_FOR_STREAM,
    "Context Sync": WaitKind.HOST_FOR_DEVICE,
}


class Activity(NamedTuple):
    """Named as the tables are."""

    launches: list[Row]
    kernels: list[Row]
    waits: list[Row]


def is_from_torch(event: Any) -> bool:
    """As opposed to the device's tracer, whose own overhead belongs to no process."""
    if event.name() in _MEMORY_EVENTS:
        return True
    if event.name() == _EVENT_REACHED:
        return False
    return event.device_type().name == "CPU" and event.device_index() > 0 and not is_launch(event)


def is_launch(event: Any) -> bool:
    """By its name, since older versions of torch don't give the activity's type."""
    text = event.name()
    is_call = _RUNTIME_CALL.match(text) and text != _EVENT_REACHED
    return bool(is_call and not event.scope() and event.sequence_nr() < 0)


def read_activity(
    events: Iterable[Any],
    name: Callable[[str], int],
    clock: Clock,
    thread_id: Callable[[int, int], int],
    is_wanted: Callable[[int], bool],
) -> Activity:
    """From all of Kineto's events. Work is kept if `is_wanted` of the time of its launch."""
    rows = Activity([], [], [])
    on_device, ranges, unwanted = [], set(), set()
    for event in events:
        if is_from_torch(event):
            if event.scope() == _USER_SCOPE:  # a Triton kernel's operator has its name too
                ranges.add(event.name())
        elif event.start_ns() <= 0 or event.name() == _EVENT_REACHED:  # unfinished, or of no use
            continue
        elif event.device_type().name != "CPU":
            on_device.append(event)
        elif is_launch(event):
            start_ns, correlation = clock(event.start_ns()), event.correlation_id()
            if is_wanted(start_ns):
                thread = thread_id(event.device_resource_id(), start_ns)
                when = start_ns, event.duration_ns()
                rows.launches.append((thread, name(event.name()), *when, correlation))
            else:
                unwanted.add(correlation)

    waits = []
    devices: dict[int, int] = {}  # by context: Kineto may not know a wait's, but a kernel's tells
    for event in on_device:
        text, correlation = event.name(), event.correlation_id()
        # Kineto repeats each `record_function` range on the device.
        if text in ranges or correlation in unwanted:
            continue
        if text in _WAITS:
            waits.append(event)
            continue
        kind, device, size = _kind(text), event.device_index(), NONE
        if kind is not KernelKind.KERNEL or device not in devices.values():
            details = _details(event)
            devices[details.get("context", -1 - device)] = device
            size = details.get("bytes", NONE)
        place, when = (device, event.device_resource_id()), _when(event, clock)
        rows.kernels.append((*place, kind, name(text), *when, correlation, size))
    rows.waits.extend(_wait_row(event, clock, devices) for event in waits)
    return rows


def _wait_row(event: Any, clock: Clock, devices: dict[int, int]) -> Row:
    details = _details(event)
    device = devices.get(details["context"]) if "context" in details else None
    return (
        event.device_index() if device is None else device,
        max(event.device_resource_id(), NONE),
        _WAITS[event.name()],
        *_when(event, clock),
        event.correlation_id(),
        details.get("wait_on_stream", NONE),
        details.get("wait_on_cuda_event_record_corr_id", NONE),
    )


def _when(event: Any, clock: Clock) -> tuple[int, int]:
    return clock(event.start_ns()), event.duration_ns()


def _details(event: Any) -> dict[str, int]:
    """Older versions of torch give none. The text isn't always JSON: a bandwidth may be `inf`."""
    text = event.metadata_json() if hasattr(event, "metadata_json") else ""
    return {key: int(number) for key, number in _WHOLE_NUMBER.findall(text)}


def _kind(name: str) -> KernelKind:
    if name.startswith(_COPY_PREFIXES):
        return KernelKind.COPY
    return KernelKind.FILL if name.startswith(_FILL_PREFIXES) else KernelKind.KERNEL
