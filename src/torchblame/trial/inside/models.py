"""Finds the outermost modules that the first step calls, and then compiles or autocasts them."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from torchblame.record.hooking.patches import Patches
from torchblame.trial.brief import Brief
from torchblame.trial.inside.outbox import Outbox, calling_site


class Models:
    def __init__(self, brief: Brief, outbox: Outbox) -> None:
        self._brief, self._outbox = brief, outbox
        self._found: dict[int, tuple[Module, torch.device]] = {}
        self._thread = threading.local()
        self._looking = True
        self._patches = Patches()
        self._patches.replace(Module, "__call__", self._wrap_call)

    def first_step_ended(self) -> None:
        self._patches.undo()
        self._looking = False  # our wrapper stays if another has since been put around it
        while self._found:
            _, (module, device) = self._found.popitem()
            if self._brief.fix == "compile" and not _is_compiled(module):
                if _is_torchs_own(module):
                    module.forward = torch.compile(module.forward)
                else:
                    module.compile()
                self._outbox.send("applied")
            elif self._brief.fix == "autocast":
                module.forward = _in_bfloat16(module.forward, device)
                self._outbox.send("applied")

    def _wrap_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            looking = self._looking and not torch.compiler.is_compiling()
            if not looking or getattr(self._thread, "in_model", False):
                return original(module, *args, **kwargs)
            self._note(module)
            self._thread.in_model = True
            try:
                return original(module, *args, **kwargs)
            finally:
                self._thread.in_model = False

        return __call__

    def _note(self, module: Module) -> None:
        parameter = next(module.parameters(), None)
        if parameter is None or id(module) in self._found or torch.utils.data.get_worker_info():
            return
        device = parameter.device
        self._found[id(module)] = module, device
        self._outbox.send(
            "model",
            site=calling_site(),
            device=device.type,
            torchs_own=_is_torchs_own(module),
            compiled=_is_compiled(module),
            mixed=parameter.dtype != torch.float32 or torch.is_autocast_enabled(device.type),
        )


def _is_torchs_own(module: Module) -> bool:
    """As `Sequential` is. `.compile()` does nothing for those, since Dynamo skips torch's files."""
    return type(module).forward.__module__.startswith("torch.nn.")


def _is_compiled(module: Module) -> bool:
    return any(
        hasattr(part.forward, "_torchdynamo_orig_callable") or part._compiled_call_impl is not None
        for part in module.modules()
    )


def _in_bfloat16(forward: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The loss is computed outside, so what it is given stays float32."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16):
            return tree_map_only(torch.Tensor, widened, forward(*args, **kwargs))

    return call
