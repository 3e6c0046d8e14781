"""torch's `tensorboard_trace_handler` is a closure, which cannot be pickled for spawned ranks."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

Handler = Callable[[Any], object]


@dataclasses.dataclass
class _TensorboardHandler:
    arguments: dict[str, Any]

    def __call__(self, profiler: Any) -> None:
        from torch.profiler import tensorboard_trace_handler

        tensorboard_trace_handler(**self.arguments)(profiler)


def picklable(handler: Handler | None) -> Handler | None:
    """An equal of torch's handler. Any other is returned as it is."""
    if not inspect.isfunction(handler) or handler.__module__ != "torch.profiler.profiler":
        return handler
    from torch.profiler import tensorboard_trace_handler as make

    if not handler.__qualname__.startswith(f"{make.__name__}."):
        return handler
    names = inspect.signature(make).parameters
    held = inspect.getclosurevars(handler).nonlocals
    return _TensorboardHandler({name: held[name] for name in names if name in held})
