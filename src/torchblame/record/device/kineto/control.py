"""Starts and stops torch's profilers, below `torch.profiler` and its slow event tree."""

from typing import Any

import torch
from torch._C._profiler import ProfilerActivity, ProfilerConfig, ProfilerState, _ExperimentalConfig

from torchblame.record.device.kineto.quiet import kineto_silenced

autograd: Any = torch._C._autograd


def configure(
    state: ProfilerState, shapes: bool = False, memory: bool = False, stacks: bool = False
) -> ProfilerConfig:
    return ProfilerConfig(state, shapes, memory, stacks, False, stacks, _ExperimentalConfig())


def start_kineto(config: ProfilerConfig, activities: set[ProfilerActivity]) -> None:
    with kineto_silenced():
        try:
            autograd._prepare_profiler(config, activities)
        except RuntimeError as error:
            if "not running" not in str(error):
                raise
            end_stray_trace()
            autograd._prepare_profiler(config, activities)
    autograd._enable_profiler(config, activities)


def end_stray_trace() -> None:
    """One left by a fork's parent or another thread, on which older versions of torch trip."""
    autograd._enable_profiler(configure(ProfilerState.KINETO), {ProfilerActivity.CPU})
    autograd._disable_profiler()


def stop_kineto() -> Any:
    return autograd._disable_profiler()


def slot_is_taken() -> bool:
    return bool(autograd._profiler_type().name != "NONE")


def drop_profiler() -> None:
    """Empty this thread's slot without a call into Kineto, which is the parent's or another's."""
    autograd._disable_profiler_legacy(autograd._ProfilerDisableOptions(True, False))


def in_backward() -> bool:
    """The engine restores the slot after each node, undoing a start or a stop made inside."""
    return bool(torch._C._current_graph_task_id() != -1)
