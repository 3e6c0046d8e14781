"""The places in a program that `--step-at` and `--phase` name. Needs no torch."""

import ast
import os
import tokenize
import warnings
from collections.abc import Iterator

PHASE_NAMES = ("data", "forward", "backward", "optimizer", "other")


def checked_step_at(text: str) -> str:
    """`FILE:LINE` with an absolute path. Raises ValueError unless a statement is there."""
    file, _, line = text.rpartition(":")
    if not file or not (line.isascii() and line.isdecimal()):
        raise ValueError(f"{text!r} is not FILE:LINE, as in train.py:42")
    statement_lines(file, int(line))
    return f"{os.path.abspath(file)}:{int(line)}"


def checked_phase(text: str) -> str:
    """`NAME=FILE:FUNCTION` with an absolute path. Raises ValueError unless it is defined there."""
    name, file, function = split_phase(text)
    if not (name and file and function):
        raise ValueError(f"{text!r} is not NAME=FILE:FUNCTION, as in data=train.py:get_batch")
    if name not in PHASE_NAMES:
        raise ValueError(f"{name!r} is not one of {', '.join(PHASE_NAMES)}")
    if not any(f".{known}".endswith(f".{function}") for known in _functions(_parse(file))):
        raise ValueError(f"{file} defines no function {function!r}")
    return f"{name}={os.path.abspath(file)}:{function}"


def split_phase(text: str) -> tuple[str, str, str]:
    name, _, place = text.partition("=")
    file, _, function = place.rpartition(":")
    return name, file, function


def statement_lines(file: str, line: int) -> range:
    """Those of the statement on this line. Of a `for`, an `if` and their like, only the head's."""
    found = range(0)
    for node in ast.walk(_parse(file)):  # inner statements come later
        if isinstance(node, ast.stmt) and not _is_docstring(node):
            body = getattr(node, "body", None)
            last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
            if node.lineno <= line <= last:
                found = range(node.lineno, last + 1)
    if not found:
        raise ValueError(f"{file} has no statement on line {line}")
    return found


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _parse(file: str) -> ast.Module:
    try:
        with tokenize.open(file) as source, warnings.catch_warnings(action="ignore"):
            return ast.parse(source.read())
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from error
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{file} is not Python source: {error}") from error


def _functions(node: ast.AST, prefix: str = "") -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name
            yield from _functions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.ClassDef):
            yield from _functions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _functions(child, prefix)
