"""`--compile-lines`: turns the marks in Inductor's generated files into `graph_lines` rows."""

import json
import re
import sys
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch.nn import Module

from torchblame.record.compile.inductor_marks import MARK, InductorMarks
from torchblame.record.hooking.shield import pass_on
from torchblame.record.program.reach import reachable
from torchblame.record.program.sources import source_text
from torchblame.record.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.store.schema import COMPILED_MODULE_MARKER, NONE, RESUMED_FUNCTION

# Graphs that were compiled without marks, and that Dynamo has since been made to forget.
_forgotten: set[str] = set()


class GraphLines:
    def __init__(self, observer: Observer, rows: Rows) -> None:
        self._observer = observer
        self._rows = rows
        self._loaded = 0
        self._read: set[str] = set()
        self._names: dict[str, dict[tuple[str, int], str]] = {}
        self._marks = InductorMarks(rows, _forget_unmarked_graphs)

    def remove(self) -> None:
        self._marks.remove()

    def poll(self, compiled: bool) -> None:
        if not compiled and len(_loaded_modules()) == self._loaded:
            return
        self._loaded = len(_loaded_modules())
        classes: set[str] = set()
        for file in _graph_files() - self._read:
            self._read.add(file)
            for lines, paths in marked_calls(_text(file)):
                for path, weight in paths:
                    stack = self._stack(path)
                    self._rows["graph_lines"].extend((file, line, stack, weight) for line in lines)
                    classes.update(f[1].split()[0] for f in path if f[0] == COMPILED_MODULE_MARKER)
        # A model that only ever runs inside a graph is never seen being called.
        for module in reachable(Module) if classes else ():
            if type(module).__name__ in classes:
                self._observer.module_id(module)

    def _stack(self, path: list[list[Any]]) -> int:
        stack = NONE
        for file, function, line in path:
            if file != COMPILED_MODULE_MARKER:
                function = self._qualified(file, RESUMED_FUNCTION.sub(r"\1", function), line)
            stack = self._observer.child_stack(stack, file, function, line, NONE)
        return stack

    def _qualified(self, file: str, function: str, line: int) -> str:
        """Dynamo says `forward`, where a running frame says `Block.forward`."""
        if file not in self._names:
            self._names[file] = {
                (code.co_name, number): code.co_qualname
                for code in _functions_in(file)
                for _, _, number in code.co_lines()
                if number
            }
        return self._names[file].get((function, line), function)


def marked_calls(text: str) -> Iterator[tuple[list[int], list[Any]]]:
    """For each kernel call: its line with those that allocate its outputs, and its call paths."""
    kernel, paths = "", []
    allocations: list[int] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith(MARK):
            kernel, paths = json.loads(line.removeprefix(MARK))
        elif line.startswith("#"):
            continue
        elif kernel and re.search(rf"{re.escape(kernel)}(\.run)?\(", line):
            yield [*allocations, number], paths
            kernel, allocations = "", []
        elif "= empty_strided" in line:
            allocations.append(number)
        elif line.startswith(("def ", "return ", "aten.", "torch.ops.")):
            allocations = []


def _functions_in(file: str) -> Iterator[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            pending = [compile(source_text(file), file, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _loaded_modules() -> list[Any]:
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return getattr(cache, "modules", [])


def _graph_files() -> set[str]:
    """Inductor loads each Triton kernel as a module too; only a graph has `call`."""
    return {module.__file__ for module in list(_loaded_modules()) if hasattr(module, "call")}


def _text(file: str) -> str:
    try:
        with open(file, encoding="utf-8", errors="replace") as source:
            return source.read()
    except OSError as error:
        pass_on(error)
        return ""


def _forget_unmarked_graphs() -> None:
    """What was compiled before the profiler started must be compiled again."""
    if unmarked := {file for file in _graph_files() - _forgotten if MARK not in _text(file)}:
        _forgotten.update(unmarked)
        sys.modules["torch._dynamo"].reset_code_caches()
