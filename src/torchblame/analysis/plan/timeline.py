"""A step's blocks as lifetimes, and the moment at which they hold the most."""

import functools
from dataclasses import dataclass

import numpy as np

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Flags, Ints
from torchblame.analysis.plan.scaling import Floats
from torchblame.analysis.plan.step import RecordedStep


class Ticks:
    """Numbers a step's allocations and frees, with room after each for a whole forward pass."""

    def __init__(self, step: RecordedStep) -> None:
        times = np.r_[ints(step.blocks, "born_ns"), ints(step.blocks, "died_ns")]
        self._times = np.unique(times[(times >= step.start_ns) & (times < step.end_ns)])
        self._end_ns = step.end_ns
        self.room = len(self._times) + 4

    def of(self, time_ns: Ints | int) -> Ints:
        """That of the last event by then. It is 0 before the step."""
        count = np.searchsorted(self._times, time_ns, "right") + (time_ns >= self._end_ns)
        return np.asarray(count * self.room, dtype=np.int64)


@dataclass(frozen=True)
class Timeline:
    """Each lives over the ticks [born, died). A recomputed block is there twice."""

    block: Ints  # the row of `RecordedStep.blocks`
    born: Ints
    died: Ints
    recomputed: Flags

    @classmethod
    def recorded(cls, step: RecordedStep, ticks: Ticks) -> "Timeline":
        born, died = (ticks.of(ints(step.blocks, end)) for end in ("born_ns", "died_ns"))
        return cls(np.arange(len(born)), born, died, np.zeros(len(born), dtype=bool))

    @functools.cached_property
    def _order(self) -> Ints:
        return np.argsort(np.r_[self.died, self.born], kind="stable")  # at one tick, frees first

    def peak(self, sizes: Floats) -> tuple[int, int]:
        """Its bytes and its tick, given each block's size."""
        size = sizes[self.block].round() * (self.died > self.born)
        levels = np.cumsum(np.r_[-size, size][self._order])
        highest = int(levels.argmax())
        return int(levels[highest]), int(np.r_[self.died, self.born][self._order[highest]])

    def live(self, tick: int) -> Ints:
        """Rows of this timeline."""
        return np.flatnonzero((self.born <= tick) & (self.died > tick))
