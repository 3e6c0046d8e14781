"""Which stacks' Python objects and NumPy arrays pile up, on the native recorder."""

import sys
from array import array
from collections.abc import Iterator

from torchblame.record.observers.native import core
from torchblame.record.program.sources import package_of
from torchblame.record.protocols import Naming
from torchblame.store.schema import NONE
from torchblame.store.schema.memory import Growth

_MOST_SITES = 50
_FIRST_NUMPY = (1, 22)  # with a handler for its arrays' memory


class HeapProbe:
    def __init__(self) -> None:
        self._stacks: list[tuple[int, str, str, int]] = []
        self._readings: list[dict[tuple[int, int], int]] = []
        core.start_heap_probe(_numpy_api())

    def read(self) -> None:
        if reading := core.read_heap_probe():
            (stacks, kinds, sizes), (parents, files, functions, lines) = reading
            sites = zip(array("i", stacks), kinds, strict=True)
            self._readings.append(dict(zip(sites, array("q", sizes), strict=True)))
            places = array("i", parents), files, functions, array("i", lines)
            self._stacks += zip(*places, strict=True)

    def stop(self) -> None:
        core.stop_heap_probe()

    def growth(self, naming: Naming) -> Iterator[tuple[Growth, int, int]]:
        """After three readings: the kind, stack and bytes of what grew in both intervals."""
        if len(self._readings) != 3:
            return
        first, middle, last = self._readings
        grown = {}
        for site, size in last.items():
            rises = middle.get(site, 0) - first.get(site, 0), size - middle.get(site, 0)
            if is_steady(*rises) and not self._is_ours(site[0]):
                grown[site] = sum(rises)
        for stack, kind in sorted(grown, key=grown.__getitem__)[-_MOST_SITES:]:
            yield Growth(kind), self._stored(stack, naming), grown[stack, kind]

    def _is_ours(self, stack: int) -> bool:
        while stack != NONE:
            stack, file, _, _ = self._stacks[stack]
            if (package := package_of(file)) != "stdlib":
                return package == "torchblame"
        return False

    def _stored(self, stack: int, naming: Naming) -> int:
        path = []
        while stack != NONE:
            path.append(self._stacks[stack])
            stack = path[-1][0]
        for _, file, function, line in reversed(path):
            stack = naming.child_stack(stack, file, function, line, NONE)
        return stack


def is_steady(earlier: int, later: int) -> bool:
    """Unlike one jump, such as a list's move to a larger block."""
    return min(earlier, later) > max(earlier, later) / 4 > 0


def _numpy_api() -> object:
    for name in ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath"):
        if (module := sys.modules.get(name)) and "_ARRAY_API" in vars(module):
            version = tuple(map(int, sys.modules["numpy"].__version__.split(".")[:2]))
            return module._ARRAY_API if version >= _FIRST_NUMPY else None
    return None
