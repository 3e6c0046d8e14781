"""Listens to optimizers and DataLoaders, the two things that every training loop has."""

import functools
import sys
from collections.abc import Callable, Hashable
from time import perf_counter_ns
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from torchblame.record.hooking.compat import never_compile, outside_compiler
from torchblame.record.hooking.patches import Patches, hide_frame

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
# How far above an optimizer's step to look for another's: `super().step()`, or a wrapper's.
_NESTED_STEP_FRAMES = 6

never_compile(hide_frame)


class LoopListener(Protocol):
    def optimizer_stepped(self, optimizer: Optimizer, now_ns: int) -> None: ...

    def iteration_began(self, loader: DataLoader[Any], start_ns: int) -> None: ...

    def batch_wanted(self, site: Hashable, now_ns: int) -> None: ...

    def batch_arrived(self, site: Hashable, iterator: Any, start_ns: int) -> None:
        """`iterator` is None if it raised instead."""

    def batches_ended(self, site: Hashable, start_ns: int) -> None: ...


class LoopHooks:
    def __init__(self, listener: LoopListener, guard: Callable[[Any], Any]) -> None:
        """`guard` wraps each of the listener's methods, to keep its faults from the program."""
        self._listener = listener
        self._guard = guard
        self._optimizer_stepped = guard(listener.optimizer_stepped)
        self._patches = Patches()
        self._patches.replace(_BaseDataLoaderIter, "__next__", self._wrap_next)
        self._patches.replace(DataLoader, "_get_iterator", self._wrap_get_iterator)
        self._handle = register_optimizer_step_post_hook(outside_compiler(self._after_step))

    def remove(self) -> None:
        """Not from inside the optimizer's hook, where torch is looping over its hooks."""
        self._patches.undo()
        self._handle.remove()

    def _after_step(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        now_ns = perf_counter_ns()
        frame: FrameType | None = sys._getframe(2).f_back
        for _ in range(_NESTED_STEP_FRAMES):
            if frame is None:
                break
            if frame.f_code is _STEP_WRAPPER:
                return
            frame = frame.f_back
        self._optimizer_stepped(optimizer, now_ns)

    def _wrap_next(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        wanted = outside_compiler(self._guard(self._listener.batch_wanted))
        arrived = outside_compiler(self._guard(self._listener.batch_arrived))
        ended = outside_compiler(self._guard(self._listener.batches_ended))

        @never_compile
        def __next__(iterator: Any) -> Any:
            caller = sys._getframe().f_back or sys._getframe()
            site = (
                id(getattr(iterator, "_index_sampler", None)),
                id(caller.f_code),
                caller.f_lineno,
            )
            del caller
            wanted(site, perf_counter_ns())
            start_ns = perf_counter_ns()
            try:
                batch = original(iterator)
            except BaseException as error:
                if isinstance(error, StopIteration):
                    ended(site, start_ns)
                else:
                    arrived(site, None, start_ns)
                hide_frame(error)
                raise
            arrived(site, iterator, start_ns)
            return batch

        # Dynamo never traces into torch's own `__next__`, and must not into this one.
        __next__._torchdynamo_disable = True  # type: ignore[attr-defined]
        __next__._torchdynamo_disable_msg = None  # type: ignore[attr-defined]
        return functools.update_wrapper(__next__, original)

    def _wrap_get_iterator(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        began = outside_compiler(self._guard(self._listener.iteration_began))

        @never_compile
        def _get_iterator(loader: DataLoader[Any]) -> Any:
            start_ns = perf_counter_ns()
            try:
                iterator = original(loader)
            except BaseException as error:
                hide_frame(error)
                raise
            began(loader, start_ns)
            return iterator

        return functools.update_wrapper(_get_iterator, original)


class TorchAutograd:
    """What the step finder asks about the program's state."""

    def __init__(self, watched_parameter: Callable[[], torch.Tensor | None]) -> None:
        self._watched_parameter = watched_parameter

    def grad_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def optimizer_exists(self) -> bool:
        # torch marks a class's `step` when it makes the first instance.
        pending = Optimizer.__subclasses__()
        while pending:
            kind = pending.pop()
            if getattr(kind.step, "hooked", False):
                return True
            pending += kind.__subclasses__()
        return False

    def progress(self) -> Hashable:
        """A backward pass where a parameter can show it; else any new autograd node."""
        parameter = self._watched_parameter()
        if parameter is None:
            return torch._C._autograd._get_sequence_nr()
        gradient = parameter.grad
        return None if gradient is None else (id(gradient), gradient._version)
