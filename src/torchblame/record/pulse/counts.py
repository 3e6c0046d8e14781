"""Counts of samples by thread and stack, and the tree that those stacks form."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from torchblame.record.pulse.samples import NO_STACK, Place, Sample, Taken
from torchblame.store.schema import NONE

# Of threads other than the loop's, in one stretch.
_MOST_THREADS, _MOST_STACKS_OF_A_THREAD = 12, 40


class StackTree:
    """The samplers' stacks. Only those that get written are given ids in the recording."""

    def __init__(self, child_stack: Callable[[int, str, str, int, int], int]) -> None:
        self.parents: list[int] = []
        self._places: list[Place] = []
        self._child_stack = child_stack
        self._stored = {NO_STACK: NONE}
        self._first_id = 0

    def begin_sampler(self) -> None:
        """What follows is from another sampler, whose ids start at 0 again."""
        self._first_id = len(self.parents)

    def add(self, taken: Taken) -> Iterable[Sample]:
        """Returns the samples, with this tree's ids."""
        first = self._first_id
        for parent, place in taken.stacks:
            self.parents.append(parent if parent == NO_STACK else parent + first)
            self._places.append(place)
        return [(at, weight, thread, stack + first) for at, weight, thread, stack in taken.samples]

    def stored_id(self, stack: int) -> int:
        missing = []
        while stack not in self._stored:
            missing.append(stack)
            stack = self.parents[stack]
        stored = self._stored[stack]
        for stack in reversed(missing):
            stored = self._stored[stack] = self._child_stack(stored, *self._places[stack], NONE)
        return stored


Figures = list[int]  # time, samples, visits


class Counts:
    def __init__(self) -> None:
        self._figures: dict[tuple[int, int], Figures] = defaultdict(lambda: [0, 0, 0])

    def add(self, samples: Iterable[Sample], last_stacks: dict[int, int]) -> None:
        """`last_stacks` has each thread's previous sample, and is kept up to date."""
        for _, weight_ns, thread, stack in samples:
            figures = self._figures[thread, stack]
            figures[0] += weight_ns
            figures[1] += 1
            if last_stacks.get(thread) != stack:
                figures[2] += 1
                last_stacks[thread] = stack

    def take_in(self, other: "Counts") -> None:
        for key, figures in other._figures.items():
            _add_to(self._figures[key], figures)

    def rows(self, tree: StackTree, loop_thread: int, most: int) -> Iterator[tuple[int, ...]]:
        """Thread, stored stack and figures, with at most `most` stacks for the loop's thread."""
        threads: dict[int, dict[int, Figures]] = defaultdict(dict)
        for (thread, stack), figures in self._figures.items():
            threads[thread][stack] = figures
        # Those that moved most come first: one that stood still has done no work.
        others = sorted(threads.keys() - {loop_thread}, key=lambda t: -_visits(threads[t]))
        for thread in others[_MOST_THREADS:]:
            for stack, figures in threads.pop(thread).items():
                _add_to(threads[NONE].setdefault(stack, [0, 0, 0]), figures)
        for thread, stacks in threads.items():
            limit = most if thread == loop_thread else _MOST_STACKS_OF_A_THREAD
            kept = _fold(stacks, tree.parents, limit) if len(stacks) > limit else stacks
            for stack in sorted(kept):
                yield thread, tree.stored_id(stack), *kept[stack]


def _add_to(figures: Figures, more: Figures) -> None:
    for index, value in enumerate(more):
        figures[index] += value


def _visits(stacks: dict[int, Figures]) -> int:
    return sum(figures[2] for figures in stacks.values())


def _fold(stacks: dict[int, Figures], parents: list[int], most: int) -> dict[int, Figures]:
    """A stack with less than one part in `most` of the time counts as its parent."""
    least_ns = sum(figures[0] for figures in stacks.values()) / most
    pending = [-stack for stack in stacks]  # children have higher ids, and go first
    heapq.heapify(pending)
    while pending:
        stack = -heapq.heappop(pending)
        parent = parents[stack]
        if stacks[stack][0] < least_ns and parent != NO_STACK:
            if parent not in stacks:
                stacks[parent] = [0, 0, 0]
                heapq.heappush(pending, -parent)
            _add_to(stacks[parent], stacks.pop(stack))
    return stacks
