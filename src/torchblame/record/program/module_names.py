"""Gives each module its path in the model that it belongs to, holding no module alive."""

import functools
import gc
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module

from torchblame.record.rows import Rows

T = TypeVar("T")

_FREE_SEARCHES = 8
_SEARCH_TIME_SHARE = 0.005


def live_instances(kind: type[T]) -> list[T]:
    # By type, never by `isinstance`: that would wake every lazy proxy in the process.
    objects = gc.get_objects()
    kinds = {cls for cls in set(map(type, objects)) if issubclass(cls, kind)}
    return [item for item in objects if type(item) in kinds]


def _compiled(module: Module) -> Module:
    """A traced module is a shell around the scripted one that has its members."""
    compiled: Module = vars(module).get("_actual_script_module", module)
    return compiled


def class_name(module: Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(_compiled(module), "original_name", type(module).__name__))
    return type(module).__name__


def members(module: Module, kind: str) -> list[tuple[str, Any]]:
    """`_modules`, `_parameters` or `_buffers`, without the user's `__getattr__`."""
    found = vars(_compiled(module)).get(kind) or {}
    return [(name, member) for name, member in found.items() if member is not None]


def children(module: Module) -> list[tuple[str, Module]]:
    return members(module, "_modules")


def descendants(root: Module) -> Iterator[tuple[str, Module]]:
    """As `named_modules()`, which a subclass may have overridden."""
    seen, pending = set(), [("", root)]
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            prefix = f"{path}." if path else ""
            pending += [(prefix + name, child) for name, child in reversed(children(module))]


class ModuleNames:
    def __init__(self, rows: Rows, on_death: Callable[[int, Any], None] | None = None) -> None:
        """`on_death(address, reference)` should be a C function: it may run at any moment."""
        self._rows = rows
        self._on_death = on_death
        self._ids: dict[tuple[str, str, str], int] = {}
        self._known: dict[int, tuple[weakref.ref[Module], int]] = {}
        self._roots: dict[str, weakref.ref[Module]] = {}
        self._searches = 0
        self._next_search_ns = 0
        self._prune_at = 1024

    def id_of(self, module: Module) -> int:
        known = self._lookup(module)
        if known is None:
            self._name_model(self._root_of(module))
            known = self._lookup(module)
        assert known is not None
        return known

    def live(self) -> list[tuple[Module, int]]:
        pairs = [(reference(), number) for reference, number in list(self._known.values())]
        return [(module, number) for module, number in pairs if module is not None]

    def _lookup(self, module: Module) -> int | None:
        entry = self._known.get(id(module))
        return entry[1] if entry and entry[0]() is module else None

    def _root_of(self, module: Module) -> Module:
        """A module does not know its parent, and the root may never be called: search the heap."""
        start_ns = time.perf_counter_ns()
        # A program that makes modules in every step must not pay for a search each time.
        if self._searches >= _FREE_SEARCHES and start_ns < self._next_search_ns:
            return module
        parents: dict[int, list[Module]] = {}
        for parent in live_instances(Module):
            for _, child in children(parent):
                parents.setdefault(id(child), []).append(parent)
        ancestors, pending = {id(module): module}, [module]
        while pending:
            fresh = [p for p in parents.get(id(pending.pop()), []) if id(p) not in ancestors]
            ancestors.update((id(parent), parent) for parent in fresh)
            pending += fresh
        tops = [m for m in ancestors.values() if id(m) not in parents] or [module]
        self._searches += 1
        took_ns = time.perf_counter_ns() - start_ns
        self._next_search_ns = start_ns + int(took_ns / _SEARCH_TIME_SHARE)
        return max(tops, key=lambda top: sum(1 for _ in descendants(top)))

    def _name_model(self, root: Module) -> None:
        label = self._label(root)
        for path, module in descendants(root):
            if self._lookup(module) is None:
                key = (label, path, class_name(module))
                if key not in self._ids:
                    self._ids[key] = len(self._ids)
                    self._rows["modules"].append((self._ids[key], *key))
                callback = self._on_death and functools.partial(self._on_death, id(module))
                self._known[id(module)] = weakref.ref(module, callback), self._ids[key]
        if len(self._known) > self._prune_at:
            self._known = {key: e for key, e in self._known.items() if e[0]() is not None}
            self._prune_at = 2 * len(self._known) + 1024

    def _label(self, root: Module) -> str:
        """The class, numbered while several models of it are alive."""
        label, count = class_name(root), 1
        while label in self._roots and (holder := self._roots[label]()) is not None:
            if holder is root:
                break
            count += 1
            label = f"{class_name(root)}#{count}"
        self._roots[label] = weakref.ref(root)
        return label
