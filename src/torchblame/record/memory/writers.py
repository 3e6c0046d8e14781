"""Finds the line that adds to a variable, in the bytecode near it."""

import dis
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

_ADDERS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "heappush"}
_MOST_CODES = 300

Place = tuple[str, str, int]  # file, function, line


class Scope(NamedTuple):
    """Where a variable may be written."""

    namespace: dict[str, Any]  # the globals that it was reached from
    codes: tuple[types.CodeType, ...]  # of the running frames that can see it
    owner: type | None = None  # whose attribute it is
    key: str | None = None  # under which a dict has it


def find_writer(name: str, scope: Scope, adds: bool) -> Place | None:
    """The line that `adds` an item to it, or else that computes it from itself.

    None if several do, since any might be the wrong one.
    """
    for codes in _near_to_far(scope):
        lines = [line for code in codes[:_MOST_CODES] for line in _writers(code, name, adds)]
        keyed = [place for place, constants in lines if scope.key in constants]
        if places := set(keyed or (place for place, _ in lines)):
            return places.pop() if len(places) == 1 else None
    return None


def _near_to_far(scope: Scope) -> Iterator[list[types.CodeType]]:
    if scope.owner:
        for kind in type.__dict__["__mro__"].__get__(scope.owner):
            yield _functions(dict(type.__dict__["__dict__"].__get__(kind)))
    yield [inner for code in scope.codes for inner in _with_nested(code)]
    yield _functions(scope.namespace)


def _functions(namespace: dict[str, Any]) -> list[types.CodeType]:
    functions = [each for each in list(dict.values(namespace)) if type(each) is types.FunctionType]
    return [code for function in functions for code in _with_nested(function.__code__)]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_nested(constant)


def _writers(code: types.CodeType, name: str, adds: bool) -> Iterator[tuple[Place, set[str]]]:
    """Each with the strings on its line."""
    if name not in (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return
    loaded: dict[int, set[str]] = defaultdict(set)
    stored: dict[int, set[str]] = defaultdict(set)
    for instruction in dis.get_instructions(code):
        line, operation = instruction.positions and instruction.positions.lineno, instruction.opname
        if not line:
            continue
        # From Python 3.13, one instruction may do the work of two, as STORE_FAST_LOAD_FAST does.
        verbs = [word for word in operation.split("_") if word in ("LOAD", "STORE")]
        values = instruction.argval if len(verbs) == 2 else [instruction.argval]
        for verb, value in zip(verbs, values, strict=False):
            word = "[]" if operation == "STORE_SUBSCR" else value
            if type(word) is str:
                (loaded if verb == "LOAD" else stored)[line].add(word)
    for line, words in loaded.items():
        if name in words and (stored[line] & {name, "[]"} or (adds and words & _ADDERS)):
            yield (code.co_filename, code.co_qualname, line), words
