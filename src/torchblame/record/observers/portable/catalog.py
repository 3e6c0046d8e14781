"""Gives names, frames and stacks their ids."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torchblame.store.schema import NONE, FrameKind
from torchblame.store.tables import Column


class _Ids(dict[Any, int]):
    """Looking up a key gives its id, a new one if need be.

    It has no lock for a forked child to inherit: a race only leaves a row that nothing uses.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._fresh: deque[Any] = deque()

    def __missing__(self, key: Any) -> int:
        number = next(self._numbers)
        self._fresh.append((number, *key) if isinstance(key, tuple) else (number, key))
        return self.setdefault(key, number)

    def take(self) -> list[Column]:
        rows = [self._fresh.popleft() for _ in range(len(self._fresh))]
        return list(zip(*rows, strict=True))


class Catalog:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.names = _Ids()
        self.note_function: Callable[[str], None] = lambda function: None  # at each new call path
        self._frames = _Ids()
        self._stacks = _Ids()
        self._modules: dict[int, int] = {}

    def child(
        self,
        parent: int,
        file: str,
        function: str,
        line: int,
        kind: FrameKind = FrameKind.PYTHON,
        module: int = NONE,
    ) -> int:
        stack = self._stacks[parent, self._frames[file, function, line, kind], module]
        self._modules[stack] = self.innermost_module(parent) if module == NONE else module
        self.note_function(function)
        return stack

    def innermost_module(self, stack: int) -> int:
        return self._modules.get(stack, NONE)

    def take(self) -> dict[str, Sequence[Column]]:
        """The new rows. Stacks come first, so that their frames are among those taken."""
        tables = {"stacks": self._stacks, "frames": self._frames, "names": self.names}
        return {table: columns for table, ids in tables.items() if (columns := ids.take())}
