"""Gives each module its path in the model that it belongs to, holding no module alive."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from torchblame.record.program.objects import attributes, is_a
from torchblame.record.program.reach import members, reachable, scripted_inside
from torchblame.record.rows import Rows

_FREE_SEARCHES = 8
_REUSED_LABELS = 256  # for each class; looking further for a dead model's would be quadratic
_SEARCH_TIME_SHARE = 0.005


def class_name(module: Module) -> str:
    compiled = attributes(scripted_inside(module)).get("_c")
    if is_a(module, torch.jit.ScriptModule) and compiled is not None:
        return str(compiled._type().name())
    return type(module).__name__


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
        self._labels: dict[int, str] = {}  # by the root's address
        self._later_numbers = itertools.count(_REUSED_LABELS + 1)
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
        """A module does not know its parent, and the root may never be called: look for it."""
        start_ns = time.perf_counter_ns()
        # A program that makes modules in every step must not pay for a search each time.
        is_hurried = self._searches >= _FREE_SEARCHES and start_ns < self._next_search_ns
        if is_hurried or self._replaces_a_throwaway(module):
            return module
        parents: dict[int, list[Module]] = {}
        roots = [reference() for reference in list(self._roots.values())]
        candidates = [layer for root in roots if root is not None for _, layer in descendants(root)]
        for parent in {id(m): m for m in (*candidates, *reachable(Module))}.values():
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

    def _replaces_a_throwaway(self, module: Module) -> bool:
        """As the loss that a Transformers model makes, calls and drops in each step."""
        former = self._roots.get(class_name(module))
        holds_nothing = not children(module) and not members(module, "_parameters")
        return former is not None and former() is None and holds_nothing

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
            self._labels = {key: text for key, text in self._labels.items() if key in self._known}
            self._prune_at = 2 * len(self._known) + 1024

    def _label(self, root: Module) -> str:
        """The class, numbered while several models of it are alive."""
        label = self._labels.get(id(root), "")
        if label in self._roots and self._roots[label]() is root:
            return label
        name = class_name(root)
        labels = (name if n == 1 else f"{name}#{n}" for n in range(1, _REUSED_LABELS + 1))
        free = (text for text in labels if text not in self._roots or self._roots[text]() is None)
        label = next(free, None) or f"{name}#{next(self._later_numbers)}"
        self._roots[label], self._labels[id(root)] = weakref.ref(root), label
        return label
