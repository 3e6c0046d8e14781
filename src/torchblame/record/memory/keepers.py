"""Finds the variables that hold more at each step: containers, and tensors with growing graphs.

It follows names from the loop's frames for a few levels, and so never walks the heap. It runs none
of the program's code, and holds none of its objects afterwards.
"""

import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchblame.record.memory.writers import Place, Scope, find_writer
from torchblame.record.program.objects import attributes, is_a, storages_of, tensor_property
from torchblame.record.program.reach import locals_of
from torchblame.record.program.sources import package_of

_MOST_VALUES, _DEEPEST, _MOST_MEMBERS = 4_000, 4, 64
_MOST_SIZED, _MOST_ITEMS_SIZED, _MOST_NODES = 2_000, 64, 20_000
_SEQUENCES: tuple[Any, ...] = (list, deque, tuple)
_CONTAINERS: tuple[Any, ...] = (list, dict, deque, set)
_PLAIN = (str, bytes, bytearray, int, float, bool, type(None))
_DEAD_ENDS = (type, types.FunctionType, types.MethodType, types.ModuleType, *_PLAIN)
_LEAF_NUMBER = 2**63  # the node that accumulates a gradient has a higher one


class Variable(NamedTuple):
    path: str  # `meter.values`, `history['loss']`
    name: str  # as the code that writes it spells it
    value: object
    scope: Scope


class Kept(NamedTuple):
    path: str
    place: Place | None
    items: int  # for a graph, nodes
    bytes: int | None  # None for a graph
    tensor_bytes: int = 0
    storage: tuple[str, int] | None = None  # the device and address of the largest new tensor


Key = tuple[str, str]  # the file that the path starts in, and the path


def lengths() -> dict[Key, int]:
    found = ((variable, _length(variable.value)) for variable in _variables())
    return {_key(variable): length for variable, length in found if length is not None}


def find_keepers(
    first: dict[Key, int], middle: dict[Key, int], node_numbers: range
) -> Iterator[Kept]:
    """Takes two earlier `lengths`, and the numbers of the nodes built between those."""
    budget = itertools.repeat(None, _MOST_NODES)
    graphs: set[Place | None] = set()
    for variable in _variables():
        key, value = _key(variable), variable.value
        if is_a(value, torch.Tensor):
            if _grows_from(value, node_numbers, budget):
                # What is computed from a running sum has its graph too, but does not keep it.
                place = find_writer(variable.name, variable.scope, adds=False)
                if place and place not in graphs:
                    graphs.add(place)
                    yield Kept(variable.path, place, 2 * len(node_numbers), None)
        elif key in first and first[key] < middle.get(key, 0) < (length := _length(value) or 0):
            yield _describe(variable, length - first[key])


def _key(variable: Variable) -> Key:
    return str(dict.get(variable.scope.namespace, "__file__")), variable.path


def _length(value: object) -> int | None:
    return next((int(kind.__len__(value)) for kind in _CONTAINERS if is_a(value, kind)), None)


def _variables() -> Iterator[Variable]:
    pending = deque((variable, 0) for variable in _roots())
    seen: dict[int, object] = {}
    while pending and len(seen) < _MOST_VALUES:
        variable, depth = pending.popleft()
        value = variable.value
        if id(value) in seen or issubclass(type(value), _DEAD_ENDS):
            continue
        seen[id(value)] = value
        yield variable
        if depth < _DEEPEST and not is_a(value, torch.Tensor):
            pending += ((member, depth + 1) for member in _members(variable))


def _roots() -> Iterator[Variable]:
    """Of the user's frames. A framework's objects are reached through the user's variables."""
    frames, frame = [], sys._getframe().f_back
    while frame:
        if not package_of(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    for frame in frames:
        scope = Scope(frame.f_globals, (frame.f_code,))
        yield from (Variable(name, name, value, scope) for name, value in locals_of(frame).items())
    for frame in frames:
        scope = Scope(frame.f_globals, tuple(each.f_code for each in frames))
        for name, value in list(dict.items(frame.f_globals)):
            if type(name) is str and not name.startswith("__"):
                yield Variable(name, name, value, scope)


def _members(owner: Variable) -> Iterator[Variable]:
    path, name, value, scope = owner
    if is_a(value, dict):
        for key, item in list(itertools.islice(dict.items(value), _MOST_MEMBERS)):
            if type(key) is str and key.isidentifier():
                is_layer = name == "_modules"
                inner = f"{path.rpartition('.')[0]}.{key}" if is_layer else f"{path}[{key!r}]"
                yield Variable(inner, name, item, scope._replace(key=key))
    elif type(value) in (list, tuple):
        if len(items := _latest(value, _MOST_MEMBERS)) < _MOST_MEMBERS:
            for index, item in enumerate(reversed(items)):
                yield Variable(f"{path}[{index}]", name, item, scope)
    else:
        inside = scope._replace(owner=type(value), key=None)
        for key, item in list(attributes(value).items()):
            if type(key) is str and (item is not None and _length(item) != 0):
                yield Variable(f"{path}.{key}", key, item, inside)


def _latest(container: object, count: int) -> list[object]:
    """Newest first; of a set, any."""
    if is_a(container, dict):
        return list(itertools.islice(reversed(dict.values(container)), count))
    if is_a(container, tuple):
        return list(itertools.islice(tuple.__iter__(container), count))[::-1]
    if is_a(container, set):
        return list(itertools.islice(set.__iter__(container), count))
    kinds = [kind for kind in _SEQUENCES if is_a(container, kind)]
    return list(itertools.islice(kinds[0].__reversed__(container), count)) if kinds else []


def _describe(variable: Variable, added: int) -> Kept:
    items = _latest(variable.value, min(added, _MOST_ITEMS_SIZED))
    size, storages, has_graph = _weigh(items)
    scale = added / max(len(items), 1)
    place = find_writer(variable.name, variable.scope, adds=True)
    tensor_bytes = sum(storages.values())
    if has_graph and tensor_bytes < len(items) * 1024:  # the graphs are what matters
        return Kept(variable.path, place, added, None)
    largest = max(storages, key=storages.__getitem__, default=None)
    total = round((size + tensor_bytes) * scale)
    return Kept(variable.path, place, added, total, round(tensor_bytes * scale), largest)


def _weigh(items: list[object]) -> tuple[int, dict[tuple[str, int], int], bool]:
    """The bytes that are no tensors, each storage's, and whether any tensor has a graph."""
    array: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
    size, has_graph = 0, False
    storages: dict[tuple[str, int], int] = {}
    seen: dict[int, object] = {}
    pending = deque(items)
    while pending and len(seen) < _MOST_SIZED:
        value = pending.popleft()
        if id(value) in seen or is_a(value, torch.nn.Module):
            continue
        seen[id(value)] = value
        if is_a(value, torch.Tensor):
            has_graph |= tensor_property(value, "grad_fn") is not None
            for storage in storages_of(value):
                storages[str(storage.device), storage.data_ptr()] = storage.nbytes()
        elif array and is_a(value, array):
            size += array.__sizeof__(value)  # with its data only if it owns them
            pending.append(array.base.__get__(value))
        elif type(value) in (*_PLAIN, *_CONTAINERS, tuple):
            size += sys.getsizeof(value)
            pending += _latest(value, _MOST_SIZED)
        elif not issubclass(type(value), _DEAD_ENDS):
            pending += [*_latest(value, _MOST_SIZED), *attributes(value).values()]
    return size, storages, has_graph


def _grows_from(tensor: torch.Tensor, earlier: range, budget: Iterator[None]) -> bool:
    """Whether it is newer than those nodes, yet its graph has some of them, and older ones."""
    node = tensor_property(tensor, "grad_fn")
    if node is None or not hasattr(node, "_sequence_nr") or node._sequence_nr() < earlier.stop:
        return False
    has_earlier = False
    for _ in budget:
        # In a chain of steps, the oldest input is the link to the step before.
        inputs = [each for each, _ in node.next_functions if hasattr(each, "_sequence_nr")]
        inputs = [each for each in inputs if each._sequence_nr() < _LEAF_NUMBER]
        if not inputs:
            break
        node = min(inputs, key=lambda each: each._sequence_nr())
        has_earlier |= node._sequence_nr() in earlier
        if node._sequence_nr() < earlier.start:
            return has_earlier
    return False
