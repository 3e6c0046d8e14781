"""Looks into the program's objects without running any of the program's code.

`isinstance`, `getattr` and a tensor's properties may all call into a subclass or a proxy.
"""

import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard, TypeVar

import torch

from torchblame.record.hooking.shield import pass_on

T = TypeVar("T")

_TensorBase: Any = torch._C.TensorBase
_PYTHON_DISPATCH = torch._C.DispatchKey.Python
_gradient: Callable[[torch.Tensor], torch.Tensor | None] = _TensorBase.grad.__get__
_META = torch.device("meta")
_is_leaf = _TensorBase.is_leaf.__get__


def is_a(value: object, kind: type[T]) -> TypeGuard[T]:
    return type.__subclasscheck__(kind, type(value))


def attributes(value: object) -> dict[str, Any]:
    """The instance's own, with no property or `__getattr__`."""
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def tensor_property(tensor: torch.Tensor, name: str) -> Any:
    """Such as `is_leaf`, `requires_grad` or `_version`."""
    with torch._C.DisableTorchFunction():
        return getattr(_TensorBase, name).__get__(tensor)


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """None unless it is a leaf: torch warns when another is asked."""
    with torch._C.DisableTorchFunction():
        return _gradient(tensor) if _is_leaf(tensor) else None


def parameters_of(optimizer: object) -> list[torch.Tensor]:
    groups = attributes(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in dict.get(group, "params", ())]


def storages_of(value: object) -> Iterator[torch.UntypedStorage]:
    """Those behind a tensor, one that wraps others (a sharded one), or a list of them."""
    pending, seen, found = [value], set(), []
    with torch._C.DisableTorchFunction():
        while pending:
            item: Any = pending.pop()
            kind = type(item)
            # Most are plain tensors, and a window looks at hundreds in each step.
            if kind is not torch.Tensor and kind is not torch.nn.Parameter:
                if id(item) in seen:
                    continue
                seen.add(id(item))
                if kind is list or kind is tuple:
                    pending += item
                if not is_a(item, torch.Tensor):
                    continue
                if torch._C._dispatch_keys(item).has(_PYTHON_DISPATCH):
                    held = [*gc.get_referents(item), *attributes(item).values()]
                    pending += [inner for inner in held if is_a(inner, torch.Tensor)]
            if (storage := _own_storage(item)) is not None:
                found.append(storage)
    return iter(found)


def _own_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor):
        return None
    try:
        storage: torch.UntypedStorage = _TensorBase.untyped_storage(tensor)
        return storage if storage.device != _META and storage.data_ptr() else None
    except RuntimeError as error:  # a wrapper's, or inside a torch.func transform
        pass_on(error)
        return None
