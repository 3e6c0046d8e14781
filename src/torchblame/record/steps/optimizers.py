"""The optimizers that have stepped, holding none of them alive."""

import weakref
from collections.abc import Callable, Iterator

import torch
from torch.optim import Optimizer


class Optimizers:
    def __init__(self) -> None:
        self.latest: Callable[[], Optimizer | None] = lambda: None
        # By identity: one that defines `__eq__`, as a dataclass does, cannot be hashed.
        self._alive: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

    def __iter__(self) -> Iterator[Optimizer]:
        return self._alive.values()

    def __len__(self) -> int:
        return len(self._alive)

    def add(self, optimizer: Optimizer) -> bool:
        """Make it the latest. Returns whether it is new."""
        self.latest = weakref.ref(optimizer)
        is_new = id(optimizer) not in self._alive
        self._alive[id(optimizer)] = optimizer
        return is_new

    def watched_parameter(self) -> torch.Tensor | None:
        """One whose gradient shows that a backward pass has run."""
        optimizer = self.latest()
        groups = optimizer.param_groups if optimizer else []
        trained = (
            p for group in groups[::-1] for p in reversed(group["params"]) if p.requires_grad
        )
        return next((parameter for parameter in trained if parameter.is_leaf), None)
