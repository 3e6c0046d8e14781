"""What the GPU did."""

from enum import IntEnum


class KernelKind(IntEnum):
    KERNEL = 0
    COPY = 1
    FILL = 2


class WaitKind(IntEnum):
    STREAM_FOR_EVENT = 0
    HOST_FOR_EVENT = 1
    HOST_FOR_STREAM = 2
    HOST_FOR_DEVICE = 3


TABLES: dict[str, dict[str, str]] = {
    # Calls of the device's runtime or driver on the host: launches, copies, synchronisations.
    "launches": {
        "thread": "int64",
        "name": "int32",
        "start_ns": "int64",
        "dur_ns": "int64",
        "correlation": "int64",
    },
    # Where `lines` is "sampled": the exact stack of a launch from a C call that ran no operator,
    # such as a Triton kernel's or a graph's. `time_ns` is the launch's `start_ns`.
    "launch_sites": {"time_ns": "int64", "correlation": "int64", "stack": "int32"},
    "kernels": {
        "device": "int32",
        "stream": "int64",
        "kind": "int8",  # KernelKind
        "name": "int32",
        "start_ns": "int64",
        "dur_ns": "int64",
        "correlation": "int64",
        "bytes": "int64",
    },
    # A synchronisation, with the launch that asked for it by `correlation`. A wait for an event
    # names the stream that it was recorded on, and the launch that recorded it.
    "waits": {
        "device": "int32",
        "stream": "int64",  # the one that waits, or that the host waits for; else NONE
        "kind": "int8",  # WaitKind
        "start_ns": "int64",
        "dur_ns": "int64",
        "correlation": "int64",
        "event_stream": "int64",
        "event_correlation": "int64",
    },
    # One row for each step and device in use, recorded or not; `time_ns` is the step's `end_ns`.
    "step_device": {
        "time_ns": "int64",
        "device": "int32",
        "done_ns": "int64",  # when the device had finished what the host had given it by then
    },
}
