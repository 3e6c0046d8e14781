"""Starts and stops torch's profilers, below `torch.profiler` and its slow event tree."""

import contextlib
import functools
from typing import Any

import torch
from torch._C._profiler import ProfilerActivity, ProfilerConfig, ProfilerState, _ExperimentalConfig

from torchblame.record.device.kineto.quiet import LoggedWarnings, kineto_silenced
from torchblame.record.hooking.shield import pass_on

autograd: Any = torch._C._autograd
has_started_kineto = False


def configure(
    state: ProfilerState,
    shapes: bool = False,
    memory: bool = False,
    stacks: bool = False,
    device: bool = False,
) -> ProfilerConfig:
    extras = _with_device_details() if device else _ExperimentalConfig()
    return ProfilerConfig(state, shapes, memory, stacks, False, stacks, extras)


@functools.cache
def _with_device_details() -> _ExperimentalConfig:
    """Waits and the sizes of copies, on versions of torch that can say what a wait was for."""
    if not hasattr(autograd._KinetoEvent, "metadata_json"):
        return _ExperimentalConfig()
    try:
        return _ExperimentalConfig(enable_cuda_sync_events=True, expose_kineto_event_metadata=True)
    except TypeError:  # the details came unasked at first
        return _ExperimentalConfig(enable_cuda_sync_events=True)


def start_kineto(config: ProfilerConfig, activities: set[ProfilerActivity]) -> None:
    global has_started_kineto
    # Only the first time, since NCCL's threads may be reading the environment.
    with contextlib.nullcontext() if has_started_kineto else kineto_silenced():
        has_started_kineto = True
        warnings = LoggedWarnings()
        try:
            warnings.hold_back()
            autograd._prepare_profiler(config, activities)
        except RuntimeError as error:
            pass_on(error)
            end_stray_trace()  # any other cause fails again
            autograd._prepare_profiler(config, activities)
        finally:
            warnings.allow()
    autograd._enable_profiler(config, activities)


def end_stray_trace() -> None:
    """One left by a fork's parent or another thread, on which older versions of torch trip."""
    autograd._enable_profiler(configure(ProfilerState.KINETO), {ProfilerActivity.CPU})
    autograd._disable_profiler()


def stop_kineto() -> Any:
    warnings = LoggedWarnings()
    try:
        warnings.hold_back()
        return autograd._disable_profiler()
    finally:
        warnings.allow()


def slot_is_taken() -> bool:
    return bool(autograd._profiler_type().name != "NONE")


def drop_profiler() -> None:
    """Empty this thread's slot without a call into Kineto, which is the parent's or another's."""
    autograd._disable_profiler_legacy(autograd._ProfilerDisableOptions(True, False))


def in_backward() -> bool:
    """The engine restores the slot after each node, undoing a start or a stop made inside."""
    return bool(torch._C._current_graph_task_id() != -1)
