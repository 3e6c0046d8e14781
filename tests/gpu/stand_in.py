"""Stands in for a GPU where there is none: its allocator, and its side of Kineto.

A program under test imports this. All else is real: c10's report function, the profiler slot, and
Kineto's start and stop.
"""

import ctypes
import threading
import time
from types import SimpleNamespace

import torch
from torch._C._profiler import ProfilerActivity

from torchblame.record.device.kineto import control, device

CUDA_0 = 1  # c10::Device: the type in the low byte, the index in the high one

_report = ctypes.CDLL(torch._C.__file__)["_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"]
_report.argtypes = [*[ctypes.c_int64] * 4, ctypes.c_int16]
_events = []
calls = {"synchronize": 0, "start": 0}
allocated = 0
by_pthread = False  # how CUPTI names a thread that Kineto has not met


class Event:
    """What Kineto gives for one of CUPTI's records."""

    def __init__(self, name, device_type, place, start_ns, duration_ns, correlation):
        values = {
            "name": name,
            "device_type": SimpleNamespace(name=device_type),
            "device_index": place[0],
            "device_resource_id": place[1],
            "start_ns": start_ns,
            "duration_ns": duration_ns,
            "correlation_id": correlation,
            "scope": 0,
            "sequence_nr": -1,
        }
        vars(self).update({key: (lambda value=value: value) for key, value in values.items()})


def _allocate(address, size):
    """A negative size frees."""
    global allocated
    allocated += size
    _report(address, size, allocated, 256 << 20, CUDA_0)


def _launch(name, duration_ns):
    now_ns, correlation = time.time_ns(), len(_events) + 1
    thread = (
        ctypes.c_int32(threading.get_ident()).value if by_pthread else threading.get_native_id()
    )
    _events.append(Event("cudaLaunchKernel", "CPU", (1, thread), now_ns, 100, correlation))
    _events.append(Event(name, "CUDA", (0, 7), now_ns + 5000, duration_ns, correlation))
    time.sleep(duration_ns / 1e9)


class Kernel(torch.autograd.Function):
    """An operator with a kernel each way, which leaves 64 MiB for `free`."""

    @staticmethod
    def forward(ctx, x):
        _allocate(4096, 64 << 20)
        _launch("forward_kernel", 1_000_000)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        _launch("backward_kernel", 3_000_000)
        return gradient


def free():
    """Outside any operator, as when a tensor's last reference goes."""
    _allocate(4096, -64 << 20)


def plug_in(broken=False):
    start, stop = control.start_kineto, control.stop_kineto
    tracing = []

    def start_kineto(config, activities):
        tracing[:] = [ProfilerActivity.CUDA] if ProfilerActivity.CUDA in activities else []
        calls["start"] += len(tracing)
        start(config, activities)
        _events.clear()

    def stop_kineto():
        result = stop()
        events = result.events() + (_events if tracing else [])
        tree = result.experimental_event_tree
        return SimpleNamespace(events=lambda: events, experimental_event_tree=tree)

    def synchronize():
        calls["synchronize"] += 1

    control.start_kineto, control.stop_kineto = start_kineto, stop_kineto
    device.gpu_in_use = lambda: True
    device.is_capturing_graph = lambda: False
    device.wait_for_kernels = synchronize
    if not broken:
        device.prepare_device_collection = lambda: None
