"""The optimizers that have stepped, holding none of them alive."""

import weakref
from collections.abc import Callable

import torch
from torch.optim import Optimizer


class Optimizers:
    def __init__(self) -> None:
        self.alive: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.latest: Callable[[], Optimizer | None] = lambda: None

    def add(self, optimizer: Optimizer) -> bool:
        """Make it the latest. Returns whether it is new."""
        self.latest = weakref.ref(optimizer)
        is_new = optimizer not in self.alive
        self.alive.add(optimizer)
        return is_new

    def watched_parameter(self) -> torch.Tensor | None:
        """One whose gradient shows that a backward pass has run."""
        optimizer = self.latest()
        groups = optimizer.param_groups if optimizer else []
        trained = (
            p for group in groups[::-1] for p in reversed(group["params"]) if p.requires_grad
        )
        return next((parameter for parameter in trained if parameter.is_leaf), None)
