"""Looks into the program's objects without running any of the program's code.

`isinstance`, `getattr` and a tensor's properties may all call into a subclass or a proxy.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, gt, itemgetter, not_
from typing import Any, TypeGuard, TypeVar

import torch

from torchblame.record.hooking.shield import pass_on

T = TypeVar("T")
Block = tuple[int, torch.device, int, int]  # which value has it, its device, address and bytes

_TensorBase: Any = torch._C.TensorBase
_StorageBase: Any = torch._C.StorageBase
_PYTHON_DISPATCH = torch._C.DispatchKey.Python
_gradient: Callable[[torch.Tensor], torch.Tensor | None] = _TensorBase.grad.__get__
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
    return gradients_of([tensor])[0]


def gradients_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
    with torch._C.DisableTorchFunction():
        return [_gradient(tensor) if _is_leaf(tensor) else None for tensor in tensors]


def parameters_of(optimizer: object) -> list[torch.Tensor]:
    groups = attributes(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in dict.get(group, "params", ())]


def storages_of(value: object) -> Iterator[torch.UntypedStorage]:
    """Those behind a tensor, one that wraps others (a sharded one), or a list of them."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is list or type(item) is tuple:
            pending += item
        elif is_a(item, torch.Tensor):
            if torch._C._dispatch_keys(item).has(_PYTHON_DISPATCH):
                held = [*gc.get_referents(item), *attributes(item).values()]
                pending += [inner for inner in held if is_a(inner, torch.Tensor)]
            if (storage := _own_storage(item)) is not None:
                yield storage


def blocks_of(values: Sequence[Any]) -> list[Block]:
    """As `storages_of` each. A step has hundreds, so plain tensors are asked in bulk."""
    plain = [kind is torch.Tensor or kind is torch.nn.Parameter for kind in map(type, values)]
    try:
        with torch._C.DisableTorchFunction():
            tensors, places = list(compress(values, plain)), list(compress(count(), plain))
            functional = map(torch._is_functional_tensor, tensors)
            stored = list(map(gt, map(torch._C._has_storage, tensors), functional))
            storages = list(map(_TensorBase.untyped_storage, compress(tensors, stored)))
            found = _blocks(compress(places, stored), storages)
    except RuntimeError as error:  # inside a torch.func transform
        pass_on(error)
        plain, found = [False] * len(values), []
    for place in compress(count(), map(not_, plain)):
        if values[place] is not None:
            found += _blocks(repeat(place), list(storages_of(values[place])))
    return sorted(found, key=itemgetter(0))


def _blocks(places: Iterable[int], storages: list[torch.UntypedStorage]) -> list[Block]:
    addresses = list(map(_StorageBase.data_ptr, storages))
    devices, sizes = map(attrgetter("device"), storages), map(_StorageBase.nbytes, storages)
    return list(compress(zip(places, devices, addresses, sizes, strict=False), addresses))


def _own_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor):
            return None
        try:
            storage: torch.UntypedStorage = _TensorBase.untyped_storage(tensor)
            return storage if storage.device.type != "meta" and storage.data_ptr() else None
        except RuntimeError as error:  # a wrapper's, or inside a torch.func transform
            pass_on(error)
            return None
