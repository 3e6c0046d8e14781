"""Listens to optimizers: when one is made, when it steps, and when GradScaler skips its step."""

import sys
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.wrapping import RAISED, Guard, between
from torchblame.record.program.objects import is_a

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
# How far above our hook to look for two steps: `super().step()`, or a wrapper's.
_NESTED_STEP_FRAMES = 9


class OptimizerListener(Protocol):
    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def optimizer_stepped(self, optimizer: Optimizer, now_ns: int) -> None: ...


def hook_optimizers(
    patches: Patches, listener: OptimizerListener, guard: Guard
) -> Callable[[], None]:
    """Returns the undoing of what is no patch. Not for use inside an optimizer's step."""
    stepped_under_scaler = False
    scaled: list[object] = []

    def after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        nonlocal stepped_under_scaler
        now_ns, stepped_under_scaler = perf_counter_ns(), True
        frame: FrameType | None = sys._getframe(1)
        steps_running = 0
        for _ in range(_NESTED_STEP_FRAMES):
            if frame is None:
                break
            steps_running += frame.f_code is _STEP_WRAPPER
            frame = frame.f_back
        if steps_running < 2:
            listener.optimizer_stepped(optimizer, now_ns)

    def before_scaler(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal stepped_under_scaler
        stepped_under_scaler = False
        scaled[:] = args[1:2] or [kwargs.get("optimizer")]

    def after_scaler(_args: object, result: object) -> None:
        optimizer = scaled.pop() if scaled else None
        if result is not RAISED and not stepped_under_scaler and is_a(optimizer, Optimizer):
            listener.optimizer_stepped(optimizer, perf_counter_ns())

    def after_making(args: tuple[Any, ...], _result: object) -> None:
        listener.optimizer_made(args[0])

    patches.replace(torch.GradScaler, "step", between(guard(before_scaler), guard(after_scaler)))
    patches.replace(Optimizer, "_patch_step_function", between(None, guard(after_making)))
    return register_optimizer_step_post_hook(guard(after_step)).remove


def any_optimizer_was_made() -> bool:
    """torch wraps a class's `step` when it makes the first instance."""
    pending: list[type] = [Optimizer]
    while pending:
        kind = pending.pop()
        if getattr(vars(kind).get("step"), "__code__", None) is _STEP_WRAPPER:
            return True
        pending += type.__subclasses__(kind)
    return False
