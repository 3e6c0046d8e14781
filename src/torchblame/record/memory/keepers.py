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

from torchblame.record.hooking.shield import suppress
from torchblame.record.memory.writers import Place, Scope, find_writer
from torchblame.record.program.objects import attributes, is_a, storages_of, tensor_property
from torchblame.record.program.reach import locals_of
from torchblame.record.program.sources import package_of

_MOST_VALUES, _DEEPEST, _MOST_MEMBERS = 4_000, 4, 64
_MOST_SIZED, _MOST_ITEMS_SIZED, _MOST_NODES = 2_000, 64, 20_000
_MOST_TRIES = 3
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
            with suppress(RuntimeError):  # another thread changed it meanwhile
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
    """Newest first; of a set, any. Nothing if another thread keeps changing it."""
    for _ in range(_MOST_TRIES):
        with suppress(RuntimeError):
            return _read_latest(container, count)
    return []


def _read_latest(container: object, count: int) -> list[object]:
    if is_a(container, dict):
        return list(itertools.islice(reversed(dict.values(container)), count))
    if is_a(container, tuple):
        return list(itertools.islice(tuple.__iter__(container), count))[::-1]
    if is_a(container, set):
        return list(itertools.islice(set.__iter__(container), count))
    kinds = [kind for kind in _SEQUENCES if is_a(container, kind)]
    return list(itertools.islice(kinds[0].__reversed__(container), count)) if kinds else []


def _describe(variable: Variable, added: int) -> Kept:
    scale, count = _Scale(), 0
    for item in _latest(variable.value, min(added, _MOST_ITEMS_SIZED)):
        if scale.is_spent:
            break
        scale.add(item)
        count += 1
    place = find_writer(variable.name, variable.scope, adds=True)
    tensor_bytes, share = sum(scale.storages.values()), max(count, 1) / added
    if scale.has_graph and tensor_bytes < count * 1024:  # the graphs are what matters
        return Kept(variable.path, place, added, None)
    largest = max(scale.storages, key=scale.storages.__getitem__, default=None)
    total = round((scale.other_bytes + tensor_bytes) / share)
    return Kept(variable.path, place, added, total, round(tensor_bytes / share), largest)


class _Scale:
    """Weighs values with what they hold. Some members of a long container stand for the rest."""

    def __init__(self) -> None:
        self.other_bytes = 0.0
        self.storages: dict[tuple[str, int], float] = {}
        self.has_graph = False
        self._seen: dict[int, object] = {}
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", None)

    @property
    def is_spent(self) -> bool:
        return len(self._seen) >= _MOST_SIZED

    def add(self, item: object) -> None:
        pending, most = deque([(item, 1.0)]), len(self._seen) + _MOST_SIZED
        while pending and len(self._seen) < most:
            value, weight = pending.popleft()
            if id(value) not in self._seen and not is_a(value, torch.nn.Module):
                self._seen[id(value)] = value
                pending += self._add_own(value, weight)

    def _add_own(self, value: object, weight: float) -> list[tuple[object, float]]:
        """Returns what it holds."""
        if is_a(value, torch.Tensor):
            self.has_graph |= tensor_property(value, "grad_fn") is not None
            for storage in storages_of(value):
                self.storages[str(storage.device), storage.data_ptr()] = weight * storage.nbytes()
            return []
        if self._array and is_a(value, self._array):
            self.other_bytes += weight * self._array.__sizeof__(value)  # with data that it owns
            return [(self._array.base.__get__(value), weight)]
        held: list[object] = []
        if type(value) in (*_PLAIN, *_CONTAINERS, tuple):
            self.other_bytes += weight * sys.getsizeof(value)
        elif issubclass(type(value), _DEAD_ENDS):
            return []
        else:
            held = _latest(attributes(value), _MOST_MEMBERS)
        members = _latest(value, _MOST_MEMBERS)
        length = tuple.__len__(value) if is_a(value, tuple) else _length(value) or 0
        return [
            *((each, weight) for each in held),
            *((each, weight * length / len(members)) for each in members),
        ]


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
