"""Lines and modules inside TorchScript, from the frames that Kineto keeps for its operators."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from torchblame.record.hooking.shield import pass_on
from torchblame.record.observers.portable.catalog import Catalog
from torchblame.record.observers.portable.operators import (
    BACKWARD_SCOPE,
    SCRIPT_SCOPE,
    Event,
    ScriptPlace,
)
from torchblame.record.program.module_names import ModuleNames, class_name, descendants
from torchblame.store.schema import NONE, FrameKind

_FRAME = re.compile(r"(.+)\((\d+)\): (.*)")
_LEVEL = re.compile(r"(?:([^.(]*)\(([^)]*)\))?[^.]*::[^.]*\.")  # `name(Type)::method.`
_HIERARCHY = re.compile(r'"External id": (\d+),[^{}]*?"Module Hierarchy": "([^"]*)"')
_NOWHERE = ScriptPlace((), "")
_ARCHIVE = "code/"
_SOURCE_RANGE = re.compile(r'File "(.+?)", line (\d+)')

Line = tuple[str, int]


def module_hierarchies(result: Any) -> dict[int, str]:
    """By correlation id. Only the saved trace has them."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            result.save(os.path.join(folder, "trace.json"))
            text = Path(folder, "trace.json").read_text("utf-8", "replace")
    except OSError as error:
        pass_on(error)
        return {}
    return {int(number): hierarchy for number, hierarchy in _HIERARCHY.findall(text)}


def realign(events: list[Event]) -> None:
    """For one thread's events, in order of start.

    Kineto stores no place for a backward node but hands one out for it, so every later event gets
    another's. Of that reading and the plain one, take the one with frames only in TorchScript.
    """
    given = [event.script or _NOWHERE for event in events]
    following = iter(given)
    shifted = [_NOWHERE if event.scope == BACKWARD_SCOPE else next(following) for event in events]
    inside, end_ns = [], 0
    for event in events:
        inside.append(event.start_ns < end_ns)
        if event.scope == SCRIPT_SCOPE:
            end_ns = max(end_ns, event.end_ns)
    chosen = [_NOWHERE] * len(events)
    for reading in (shifted, given):
        if all(within or not place.frames for within, place in zip(inside, reading, strict=True)):
            chosen = reading
            break
    for event, place in zip(events, chosen, strict=True):
        event.script = place if place.frames and event.scope != SCRIPT_SCOPE else None


def _original_lines(module: Module | None) -> dict[Line, set[Line]]:
    """A loaded node's source range prints where it was written, and then where it was saved."""
    if not isinstance(module, torch.jit.ScriptModule):
        return {}
    compiled: Any = module._c
    blocks = [compiled._get_method(name).graph for name in compiled._method_names()]
    lines: dict[Line, set[Line]] = {}
    while blocks:
        for node in blocks.pop().nodes():
            blocks += node.blocks()
            places = [(file, int(line)) for file, line in _SOURCE_RANGE.findall(node.sourceRange())]
            if len(places) == 2 and not node.kind().startswith(("prim::Constant", "prim::GetAttr")):
                lines.setdefault(places[1], set()).add(places[0])
    return lines


class ScriptStacks:
    def __init__(self, catalog: Catalog, names: ModuleNames) -> None:
        self._catalog = catalog
        self._names = names
        self._originals: dict[int, dict[Line, set[Line]]] = {}
        self._known: dict[tuple[int, ScriptPlace], int] = {}

    def add_to(self, events: Sequence[Event], python_stack_at: Callable[[int], int]) -> None:
        for event in events:
            if event.script:
                key = python_stack_at(event.start_ns), event.script
                if key not in self._known:
                    self._known[key] = self._stack(*key)
                event.stack = self._known[key]

    def _stack(self, stack: int, place: ScriptPlace) -> int:
        catalog, module = self._catalog, self._catalog.innermost_module(stack)
        levels, frames = _LEVEL.findall(place.hierarchy), place.frames[::-1]
        # A traced module has a level but no frame for each module above its operator.
        padded = [""] * (len(levels) - len(frames)) + list(frames)
        for index, text in enumerate(padded):
            entered = self._child(module, *levels[index]) if 0 < index < len(levels) else NONE
            if entered != NONE:
                module = entered
                marker = "<torchscript>", "Module._call_impl", 0
                stack = catalog.child(stack, *marker, FrameKind.SCRIPT, module)
            frame = _FRAME.fullmatch(text)
            if frame and (source := self._original(module, (frame[1], int(frame[2])))):
                stack = catalog.child(stack, source[0], frame[3], source[1], FrameKind.SCRIPT)
        return stack

    def _original(self, module: int, line: Line) -> Line | None:
        """After torch.jit.load, Kineto names a line of the archive's code, not the user's."""
        if not line[0].startswith(_ARCHIVE):
            return line
        if module not in self._originals:
            self._originals[module] = _original_lines(self._module(module))
        found = self._originals[module].get(line, set())
        return min(found) if len(found) == 1 else None

    def _module(self, number: int) -> Module | None:
        return next((module for module, known in self._names.live() if known == number), None)

    def _child(self, parent: int, name: str, kind: str) -> int:
        """Containers are missing from the hierarchy: the nearest match counts, if it is alone."""
        owner = self._module(parent)
        found = sorted(
            (path.count("."), self._names.id_of(child))
            for path, child in (descendants(owner) if owner is not None and name else ())
            if path.rpartition(".")[2] == name and class_name(child) == kind
        )
        alone = len(found) == 1 or (len(found) > 1 and found[0][0] < found[1][0])
        return found[0][1] if alone else NONE
