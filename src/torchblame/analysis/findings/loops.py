"""Reads the stored source for the loops that a line is in."""

import ast
import warnings
from typing import NamedTuple

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Loop(NamedTuple):
    file: str
    first: int
    last: int


class Loops:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources
        self._nodes: dict[str, list[ast.stmt | ast.expr]] = {}

    def around(self, file: str | None, line: int | None) -> list[Loop]:
        """Those in the line's own function, innermost first."""
        if file is None or line is None:
            return []
        loops = []
        for node in reversed(self._parsed(file)):
            last = node.end_lineno or node.lineno
            if node.lineno <= line <= last:
                if isinstance(node, _FUNCTIONS):
                    break
                if isinstance(node, _LOOPS):
                    loops.append(Loop(file, node.lineno, last))
        return loops

    def function_at(self, file: str, line: int) -> ast.FunctionDef | None:
        """The one whose definition starts on this line."""
        functions = (node for node in self._parsed(file) if isinstance(node, ast.FunctionDef))
        return next((function for function in functions if function.lineno == line), None)

    def _parsed(self, file: str) -> list[ast.stmt | ast.expr]:
        """Outer nodes first. Source for a newer Python, or a notebook's, may give none."""
        if file not in self._nodes:
            try:
                with warnings.catch_warnings(action="ignore"):
                    tree = ast.parse(self._sources.get(file, ""))
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                tree = ast.parse("")
            kinds = (*_LOOPS, *_FUNCTIONS)
            self._nodes[file] = [node for node in ast.walk(tree) if isinstance(node, kinds)]
        return self._nodes[file]
