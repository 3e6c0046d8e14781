"""Reads Kineto's allocation events."""

from collections.abc import Callable, Iterable
from typing import Any

from torch._C._profiler import _EventType

from torchblame.record.device.kineto.clock import Clock
from torchblame.store.schema import NONE

Row = tuple[int, ...]


def allocation_events(result: Any) -> list[Any]:
    """In time order. Only the tree has their addresses."""
    found, pending = [], list(reversed(result.experimental_event_tree()))
    allocation = _EventType.Allocation
    while pending:
        event = pending.pop()
        if event.tag == allocation:
            found.append(event)
        else:
            pending += reversed(event.children)
    return sorted(found, key=lambda event: event.start_time_ns)


class Allocations:
    def __init__(self, name: Callable[[str], int], with_cpu: bool) -> None:
        self._name = name
        self._with_cpu = with_cpu
        self._devices: dict[Any, tuple[int, bool]] = {}
        self._live: set[int] = set()

    def lose_sight(self) -> None:
        self._live.clear()

    def rows(self, events: Iterable[Any], threads: dict[int, int], clock: Clock) -> list[Row]:
        """`threads` has the system's id for each of the profiler's."""
        rows: list[Row] = []
        for event in events:
            block = event.extra_fields
            if (place := block.device) not in self._devices:
                self._devices[place] = self._name(str(place)), place.type == "cpu"
            (device, on_cpu), address, size = self._devices[place], block.ptr, block.alloc_size
            if not on_cpu:
                totals = block.total_allocated, block.total_reserved
            elif self._with_cpu and self._is_true(address, size):
                totals = NONE, NONE  # they count only what was allocated under a profiler
            else:
                continue
            thread, time_ns = threads.get(event.start_tid, NONE), clock(event.start_time_ns)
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
