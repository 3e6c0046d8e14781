"""The pace of a graph that repeats for ever is that of its slowest cycle: work over laps.

That cycle is the critical path. Whatever is not on it runs ahead until a queue is full, as the host
does of a busy device, so no queue's depth need be known.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchblame.analysis.model.intervals import Ints

_MOST_PASSES = 500  # about six are needed
_TOLERANCE_NS = 1e-3


class Cycle(NamedTuple):
    period_ns: float
    edges: Ints
    laps: int


class Repeating:
    """`doubtful` moments are where to cut, should some edges wait for each other within a step."""

    def __init__(
        self, size: int, source: Ints, target: Ints, laps: Ints, doubtful: Sequence[int] = ()
    ) -> None:
        within = np.flatnonzero(laps == 0)
        ordered = _in_order(size, source[within].tolist(), target[within].tolist(), doubtful)
        self._order = np.r_[within[np.array(ordered, np.int64)], np.flatnonzero(laps > 0)]
        self._size, self._laps = size, laps[self._order]
        self._source: list[int] = source[self._order].tolist()
        self._target: list[int] = target[self._order].tolist()
        self._entries: list[int] = np.unique(target[laps > 0]).tolist()

    def slowest_cycle(self, work_ns: NDArray[np.float64]) -> Cycle:
        """Tries to keep a period. Where moments keep slipping, their causes form a slower cycle."""
        work_ns = work_ns[self._order]
        best = Cycle(0.0, self._order[:0], 1)
        times, causes = [0.0] * self._size, [-1] * self._size
        edges = list(zip(range(len(work_ns)), self._source, self._target, strict=True))
        lengths = work_ns.tolist()
        for _ in range(_MOST_PASSES):
            slipped = False
            for (edge, source, target), length in zip(edges, lengths, strict=True):
                if (time := times[source] + length) > times[target]:
                    times[target], causes[target], slipped = time, edge, True
            if not slipped:
                break
            if cycles := self._cycles(causes):
                for cycle in cycles:
                    laps = int(self._laps[cycle].sum())
                    if (period_ns := float(work_ns[cycle].sum()) / laps) > best.period_ns:
                        best = Cycle(period_ns, self._order[cycle[::-1]], laps)
                allowed_ns = best.period_ns * (1 + 1e-9) + _TOLERANCE_NS
                lengths, causes = (work_ns - allowed_ns * self._laps).tolist(), [-1] * self._size
        return best

    def _cycles(self, causes: list[int]) -> list[list[int]]:
        found, seen = [], set[int]()
        for moment in self._entries:
            places: dict[int, int] = {}
            path: list[int] = []
            while moment not in seen and causes[moment] >= 0:
                seen.add(moment)
                places[moment] = len(path)
                path.append(causes[moment])
                moment = self._source[causes[moment]]
            if moment in places:
                found.append(path[places[moment] :])
        return found


def _in_order(
    size: int, source: list[int], target: list[int], doubtful: Sequence[int]
) -> list[int]:
    """Each edge after all those into its source. One that would close a circle is left out."""
    leaving: list[list[int]] = [[] for _ in range(size)]
    awaited = [0] * size
    for edge, (start, end) in enumerate(zip(source, target, strict=True)):
        leaving[start].append(edge)
        awaited[end] += 1
    ready, order = [moment for moment in range(size) if not awaited[moment]], []
    cuts = iter([*doubtful, *range(size)])
    while True:
        while ready:
            for edge in leaving[ready.pop()]:
                if awaited[end := target[edge]]:
                    order.append(edge)
                    awaited[end] -= 1
                    if not awaited[end]:
                        ready.append(end)
        if (cut := next((moment for moment in cuts if awaited[moment]), None)) is None:
            return order
        awaited[cut] = 0
        ready.append(cut)
