"""Starts and stops torch's profilers, below `torch.profiler` and its slow event tree."""

from typing import Any

import torch
from torch._C._profiler import ProfilerActivity, ProfilerConfig, ProfilerState, _ExperimentalConfig

from torchblame.record.kineto.quiet import kineto_silenced

autograd: Any = torch._C._autograd


def configure(
    state: ProfilerState, shapes: bool = False, memory: bool = False, stacks: bool = False
) -> ProfilerConfig:
    return ProfilerConfig(state, shapes, memory, stacks, False, stacks, _ExperimentalConfig())


def start_kineto(config: ProfilerConfig, activities: set[ProfilerActivity]) -> None:
    with kineto_silenced():
        autograd._prepare_profiler(config, activities)
    autograd._enable_profiler(config, activities)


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
