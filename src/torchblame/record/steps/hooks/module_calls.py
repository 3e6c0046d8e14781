"""Listens for calls of an outermost module, until the program shows a better sign of its steps.

A hook would be copied and pickled with its module, and would change what torch.compile sees. But
each call begins by reading the class attribute `Module._compiled_call_impl`, which is None.
"""

import sys
from collections.abc import Callable, Hashable
from types import FrameType

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.wrapping import Guard
from torchblame.record.steps.hooks.sites import caller_outside_torch, site_of

_ATTRIBUTE = "_compiled_call_impl"
_ENTRY, _CALL = Module._wrapped_call_impl.__code__, Module._call_impl.__code__
# Looking at frames costs a microsecond. So once a model repeats, other classes are passed over,
# until this many calls in a row show that it has been left behind.
_REPEATS, _CALLS_PASSED_OVER = 200, 100_000


class ModuleCalls:
    def __init__(
        self, on_call: Callable[[Hashable], None], wanted: Callable[[], bool], guard: Guard
    ) -> None:
        """`on_call` gets the site of each outermost call that is made without gradients."""
        self._on_call = on_call
        self._wanted = wanted
        self._look = guard(self._look_at)
        self._outermost_classes: set[int] = set()
        self._lookups = self._outermost_calls = self._calls_to_pass = 0
        if vars(Module).get(_ATTRIBUTE, self) is None:
            setattr(Module, _ATTRIBUTE, self)

    def remove(self) -> None:
        if vars(Module).get(_ATTRIBUTE) is self:
            setattr(Module, _ATTRIBUTE, None)

    @never_compile
    def __get__(self, module: Module | None, kind: type | None = None) -> None:
        if is_dynamo_compiling():
            return
        if self._calls_to_pass and id(kind) not in self._outermost_classes:
            self._calls_to_pass -= 1
        elif sys._getframe(1).f_code is _ENTRY:
            self._look(id(kind), sys._getframe(1))

    def _look_at(self, kind: int, entry: FrameType) -> None:
        self._lookups += 1
        # A program that never turns gradients off would pay for ever.
        if not self._wanted() or self._lookups > _CALLS_PASSED_OVER * (1 + self._outermost_calls):
            self.remove()
            return
        if torch.is_grad_enabled():
            return
        frame = entry.f_back
        while frame:
            if frame.f_code is _CALL:
                return
            frame = frame.f_back
        self._outermost_calls += 1
        if len(self._outermost_classes) < _REPEATS:
            self._outermost_classes.add(kind)
        if self._outermost_calls > _REPEATS:
            self._calls_to_pass = _CALLS_PASSED_OVER
        self._on_call(site_of(caller_outside_torch(entry)))
