"""Finds the models and tensors that the program's variables lead to.

The heap is never walked. `gc.get_objects` and `gc.get_referrers` hand out tuples that another
thread is still building, which then raises SystemError, and they miss what `gc.freeze` has moved.
"""

import ctypes
import functools
import gc
import inspect
import itertools
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module

from torchblame.record.program.objects import attributes, is_a
from torchblame.record.program.sources import package_of

T = TypeVar("T")

# The nearest objects come first, and a model is always near. Layers and weights don't count.
_MOST_OBJECTS = 30_000
_MOST_ITEMS = 2_000  # of one container, which may be a whole dataset
_CONTAINERS: tuple[Any, ...] = (list, tuple, set, frozenset, deque)
_DEAD_ENDS = (type, types.CodeType, types.FrameType, types.TracebackType, torch.Tensor)
_HELD_BY_FRAME_ONLY = 3  # with our variable, and the argument of `getrefcount`
_MEMBERS = ("_modules", "_parameters", "_buffers")


def reachable(kind: type[T]) -> list[T]:
    """From the caller's frames, and from the globals of every thread's."""
    pending = deque(_variables())
    seen: dict[int, object] = {}
    budget = _MOST_OBJECTS
    while pending and budget:
        value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_a(value, Module):
            pending.extendleft(member for name in _MEMBERS for _, member in members(value, name))
        elif not is_a(value, torch.Tensor):
            budget -= 1
        pending.extend(filter(gc.is_tracked, _held_by(value)))
    return [value for value in seen.values() if is_a(value, kind)]


def scripted_inside(module: Module) -> Module:
    """A traced module is a shell around the scripted one that has its members."""
    inner: Module = attributes(module).get("_actual_script_module", module)
    return inner


def members(module: Module, kind: str) -> list[tuple[str, Any]]:
    """`_modules`, `_parameters` or `_buffers`."""
    found = attributes(scripted_inside(module)).get(kind, {})
    # TorchScript has a mapping of its own.
    items = list(dict.items(found)) if is_a(found, dict) else found.items()
    return [(name, member) for name, member in items if member is not None]


def _held_by(value: object) -> Iterable[object]:
    if is_a(value, Module):
        own = list(attributes(value).items())
        return [item for name, item in own if name not in _torchs_own_attributes()]
    if is_a(value, types.ModuleType):
        return _user_globals(attributes(value))
    if is_a(value, types.FunctionType):
        return value.__closure__ or ()
    if is_a(value, dict):
        return list(itertools.islice(dict.values(value), _MOST_ITEMS))
    for container in _CONTAINERS:
        if is_a(value, container):
            return list(itertools.islice(container.__iter__(value), _MOST_ITEMS))
    return () if issubclass(type(value), _DEAD_ENDS) else gc.get_referents(value)


@functools.cache
def _torchs_own_attributes() -> frozenset[str]:
    return frozenset(vars(Module()))


def _variables() -> Iterator[object]:
    namespaces = {}
    # A frame that held itself would keep its callers' variables until a collection.
    running = {**sys._current_frames(), threading.get_ident(): sys._getframe(1)}
    for frame in _outward_from(sys._getframe(1)):
        if package_of(frame.f_code.co_filename) != "torchblame":
            yield from locals_of(frame).values()
    # Another thread's locals cannot be read safely while it may be running.
    for innermost in running.values():
        namespaces.update({id(f.f_globals): f.f_globals for f in _outward_from(innermost)})
    for namespace in namespaces.values():
        yield from _user_globals(namespace)


def _outward_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _user_globals(namespace: dict[str, Any]) -> list[object]:
    file = dict.get(namespace, "__file__")
    is_main = dict.get(namespace, "__name__") == "__main__"
    if not (is_main or (type(file) is str and not package_of(file))):
        return []
    return [value for name, value in list(dict.items(namespace)) if name != "__builtins__"]


def locals_of(frame: types.FrameType) -> dict[str, object]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    variables = frame.f_locals
    values = dict(variables)
    # Before Python 3.13 that is a copy, which the frame keeps, and which would keep each value
    # alive past its `del`. A higher count means that the program holds it too, as `locals()`.
    if sys.version_info < (3, 13) and sys.getrefcount(variables) == _HELD_BY_FRAME_ONLY:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
        # With nothing left to write back, this only unmarks the copy. A tracer's return would
        # otherwise take the missing names for deleted ones.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return values
