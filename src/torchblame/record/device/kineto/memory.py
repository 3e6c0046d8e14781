"""Reads Kineto's allocation events."""

from collections.abc import Callable, Sequence
from itertools import chain, compress
from operator import attrgetter, not_
from typing import Any

from torchblame.record.device.kineto.clock import Clock
from torchblame.store.schema import NONE

Row = tuple[int, ...]

_ALLOCATION = "[memory]"
_NAME, _CHILDREN, _START = map(attrgetter, ("name", "children", "start_time_ns"))
_BLOCK = attrgetter("device", "ptr", "alloc_size")


def allocation_events(result: Any) -> list[Any]:
    """In time order. Only the tree has their addresses."""
    found: list[Any] = []
    level = result.experimental_event_tree()
    while level:  # in bulk, since each call into torch costs about what an operator does
        is_allocation = [name == _ALLOCATION for name in map(_NAME, level)]
        found += compress(level, is_allocation)
        level = list(chain.from_iterable(map(_CHILDREN, compress(level, map(not_, is_allocation)))))
    return sorted(found, key=_START)


class Allocations:
    def __init__(self, name: Callable[[str], int], with_cpu: bool) -> None:
        self._name = name
        self._with_cpu = with_cpu
        self._devices: dict[Any, tuple[int, bool]] = {}
        self._live: set[int] = set()

    def lose_sight(self) -> None:
        self._live.clear()

    def rows(self, events: Sequence[Any], threads: dict[int, int], clock: Clock) -> list[Row]:
        """`threads` has the system's id for each of the profiler's."""
        rows: list[Row] = []
        for event, time_ns in zip(events, clock.of_all(map(_START, events)), strict=True):
            place, address, size = _BLOCK(block := event.extra_fields)
            if place not in self._devices:
                self._devices[place] = self._name(str(place)), place.type == "cpu"
            device, on_cpu = self._devices[place]
            if not on_cpu:
                totals = block.total_allocated, block.total_reserved
            elif self._with_cpu and self._is_true(address, size):
                totals = NONE, NONE  # they count only what was allocated under a profiler
            else:
                continue
            thread = threads.get(event.start_tid, NONE)
            rows.append((thread, time_ns, device, address, size, NONE, *totals))
        return rows

    def _is_true(self, address: int, size: int) -> bool:
        """c10 keeps the size of a block freed out of sight, and reports it for the next there."""
        if size > 0:
            self._live.add(address)
        elif address in self._live:
            self._live.remove(address)
        else:
            return False
        return True
