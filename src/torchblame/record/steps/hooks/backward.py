"""Listens to autograd's engine: `backward()`, `torch.autograd.grad` and `torch.func`."""

import functools
import itertools
import sys
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.compiler import is_dynamo_compiling

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.patches import Patches, hide_frame
from torchblame.record.hooking.wrapping import Function, Guard
from torchblame.record.program.objects import gradient_of, is_a, tensor_property
from torchblame.record.steps.hooks.sites import TORCH_FOLDER, caller_outside_torch, site_of
from torchblame.record.steps.signs import Sign

_functorch: Any = torch._C._functorch
_graph_task = torch._C._current_graph_task_id  # -1 outside a backward pass
_tracing_context = never_compile(TracingContext.try_get)
_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_FUNC_FOLDER = TORCH_FOLDER + "_functorch"
_ENGINE_ARGUMENTS = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")
_MOST_NODES = 200_000


class BackwardPass:
    """One run of the engine. It holds the program's tensors, and so is dropped when that ends."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Sequence[Tensor] = ()
    ) -> None:
        self.accumulates = kwargs.get("accumulate_grad") is True  # into each `.grad`
        self._args, self._kwargs, self._returned = args, kwargs, returned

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
        return [_unwrapped(item) for item in self._returned if is_a(item, Tensor)]


def fingerprint(weight: Tensor) -> Hashable:
    """Changes when it is updated or its gradient is reset, other than through `.data`.

    Not a weak reference, since `torch.utils.swap_tensors` refuses a tensor that has one.
    """
    gradient = gradient_of(weight)
    of_gradient = None if gradient is None else tensor_property(gradient, "_version")
    return id(weight), tensor_property(weight, "_version"), id(gradient), of_gradient


class BackwardListener(Protocol):
    """Most passes need only be counted, which is quick: it runs with no guard, and must not fail.

    The counting methods return whether the pass is to be looked at as well.
    """

    def backward_began(self) -> bool: ...

    def look_before(self, backward: BackwardPass) -> None: ...

    def backward_ended(self, accumulated: bool) -> bool:
        """Not if it raised."""

    def look_after(self, backward: BackwardPass) -> None: ...

    def backward_left(self) -> None:
        """If it raised, or after the look at its end."""


def in_backward() -> bool:
    return _graph_task() != -1


def hook_backward(patches: Patches, listener: BackwardListener, guard: Guard) -> None:
    @guard
    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        listener.look_before(BackwardPass(args, kwargs))

    @guard
    def after(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        listener.look_after(BackwardPass(args, kwargs, result or ()))

    def wrap(original: Function) -> Function:
        @never_compile
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            # A checkpoint runs a pass inside another, and the compiler runs one on fake tensors.
            counts = _graph_task() == -1 and _tracing_context() is None
            if counts and listener.backward_began():
                before(args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if counts:
                    listener.backward_left()
                hide_frame(error)
                raise
            if counts and listener.backward_ended(kwargs.get("accumulate_grad") is True):
                after(args, kwargs, result)
                listener.backward_left()
            return result

        return functools.update_wrapper(wrapper, original)

    patches.replace(torch.autograd, "_engine_run_backward", wrap)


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
