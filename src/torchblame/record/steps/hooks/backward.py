"""Listens to autograd's engine: `backward()`, `torch.autograd.grad` and `torch.func`."""

import itertools
import sys
import threading
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter_ns
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._guards import TracingContext

from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.wrapping import RAISED, Guard, between
from torchblame.record.program.objects import gradient_of, is_a, tensor_property
from torchblame.record.steps.hooks.sites import TORCH_FOLDER, caller_outside_torch, site_of
from torchblame.record.steps.signs import Sign

_functorch: Any = torch._C._functorch
_graph_task = torch._C._current_graph_task_id  # -1 outside a backward pass
_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_FUNC_FOLDER = TORCH_FOLDER + "_functorch"
_ENGINE_ARGUMENTS = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")
_MOST_NODES = 200_000


class BackwardPass:
    """One run of the engine. It holds the program's tensors, and so is dropped when that ends."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.accumulates = kwargs.get("accumulate_grad") is True  # into each `.grad`
        self.returned: Sequence[Tensor] = ()
        self._args, self._kwargs = args, kwargs

    @property
    def _given(self) -> dict[str, Any]:
        return {**dict(zip(_ENGINE_ARGUMENTS, self._args, strict=False)), **self._kwargs}

    def sign_and_site(self) -> tuple[Sign | None, Hashable]:
        """None for a gradient that is only a part of another."""
        frame = sys._getframe(1)  # our own would be a cycle, and keep the pass's tensors alive
        caller = caller_outside_torch(frame)
        if self.accumulates:
            sign = Sign.BACKWARD
        elif _passes_through(_FUNC_FOLDER, frame, caller):
            transforms = [level.key() for level in _functorch.get_interpreter_stack() or ()]
            outermost = transforms.count(_functorch.TransformType.Grad) <= 1
            return Sign.FUNCTIONAL_GRAD if outermost else None, site_of(caller)
        else:
            sign = Sign.HIGHER_ORDER_GRAD if self._given.get("create_graph") else Sign.GRAD
        return sign, site_of(caller)

    def weights(self) -> Iterator[Tensor]:
        """What it takes the gradients of, those nearest to the loss first."""
        if inputs := self._given.get("inputs"):
            yield from (_unwrapped(item) for item in inputs if is_a(item, Tensor))
            return
        outputs = [item for item in self._given.get("tensors", ()) if is_a(item, Tensor)]
        pending = [tensor_property(output, "grad_fn") for output in outputs]
        seen = {}  # which keeps each node's Python object, and so its id, alive
        for node in itertools.islice(pending, _MOST_NODES):
            if node is not None and id(node) not in seen:
                seen[id(node)] = node
                if type(node) is _ACCUMULATE_GRAD:
                    yield node.variable
                else:
                    pending += [following for following, _ in node.next_functions]

    def gradients(self) -> list[Tensor]:
        return [_unwrapped(item) for item in self.returned if is_a(item, Tensor)]


def fingerprint(weight: Tensor) -> Hashable:
    """Changes when it is updated or its gradient is reset, other than through `.data`.

    Not a weak reference, since `torch.utils.swap_tensors` refuses a tensor that has one.
    """
    gradient = gradient_of(weight)
    of_gradient = None if gradient is None else tensor_property(gradient, "_version")
    return id(weight), tensor_property(weight, "_version"), id(gradient), of_gradient


class BackwardListener(Protocol):
    def backward_began(self, backward: BackwardPass) -> None: ...

    def backward_ended(self, backward: BackwardPass, now_ns: int) -> None:
        """Not if it raised."""

    def backward_left(self) -> None:
        """In any case."""


def in_backward() -> bool:
    return _graph_task() != -1


def hook_backward(patches: Patches, listener: BackwardListener, guard: Guard) -> None:
    running = _Running()

    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A checkpoint runs a pass inside another, and the compiler runs one on fake tensors.
        if _graph_task() == -1 and TracingContext.try_get() is None:
            running.backward = backward = BackwardPass(args, kwargs)
            listener.backward_began(backward)

    def after(_args: object, result: Any) -> None:
        if (backward := running.backward) and _graph_task() == -1:
            running.backward = None
            if result is not RAISED:
                backward.returned = result or ()
                listener.backward_ended(backward, perf_counter_ns())
            listener.backward_left()

    patches.replace(torch.autograd, "_engine_run_backward", between(guard(before), guard(after)))


class _Running(threading.local):
    backward: BackwardPass | None = None


def _passes_through(folder: str, frame: FrameType | None, outer: FrameType) -> bool:
    while frame and frame is not outer:
        if frame.f_code.co_filename.startswith(folder):
            return True
        frame = frame.f_back
    return False


def _unwrapped(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor
