"""Gives every moment of the run, with its samples, to one stretch.

Steps of one stage and kind are pooled over a *period*. Periods grow with the run, so the number of
stretches grows only with the logarithm of its length.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress, count, groupby, islice, pairwise
from operator import attrgetter, itemgetter, sub
from statistics import median_low

from torchblame.record.parts import Step
from torchblame.record.pulse.counts import Counts, StackTree
from torchblame.record.pulse.samples import Sample
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE
from torchblame.store.schema.pulse import StretchKind

_MS, _SECOND = 10**6, 10**9
_PERIOD_SHARE_OF_RUN = 0.03
_SHORTEST_PERIOD_NS, _SHORTEST_UNPLACED_NS = 500 * _MS, 50 * _MS
# How long samples wait for the step that they are in to end.
_STARTUP_WAIT_NS, _SHORTEST_WAIT_NS, _LONGEST_WAIT_NS = 5 * _SECOND, 30 * _SECOND, 600 * _SECOND
_SHORTEST_GAP_NS = _MS  # a shorter one is torchblame's own moment, and goes with the next step
# A long step exceeds its neighbours by this factor, and by enough to have a sample or two more.
_LONG_FACTOR, _LONG_EXCESS_NS, _NEIGHBOURS = 1.5, 20 * _MS, 7
_MOST_LONG_STEPS = 6  # in a period, with counts of their own
_MOST_STACKS = defaultdict(lambda: 150, {StretchKind.USUAL: 1000, StretchKind.BETWEEN: 300})

_TIME, _START, _END = itemgetter(0), attrgetter("start_ns"), attrgetter("end_ns")
_SORT_OF_STEP = attrgetter("stage", "thread", "warmup", "observed", "open_start", "found_by")


@dataclass
class _Stretch:
    kind: StretchKind
    stage: str
    thread: int
    start_ns: int
    end_ns: int = 0
    total_ns: int = 0
    first_step: int = NONE
    last_step: int = NONE
    steps: int = 0
    usual_ns: int = NONE
    counts: Counts = field(default_factory=Counts)

    def add_steps(self, first: int, last: int, steps: int) -> None:
        self.first_step = min(self.first_step, first) if self.steps else first
        self.last_step = max(self.last_step, last)
        self.steps += steps


class Stretches:
    """Makes the rows of `stretches` and `pulse_counts`."""

    def __init__(self, rows: Rows, tree: StackTree, start_ns: int, thread: int) -> None:
        self.long_step_ends: set[int] = set()  # of those with their own counts; the taker clears it
        self._rows = rows
        self._tree = tree
        self._thread = thread
        self._start_ns = self._placed_ns = start_ns  # all time up to the second is in a stretch
        self._period_end_ns = start_ns + _SHORTEST_PERIOD_NS
        self._has_steps = False
        self._samples: list[Sample] = []
        self._last_stacks: dict[int, int] = {}
        self._pooled: dict[tuple[StretchKind, str, int], _Stretch] = {}
        self._long: list[tuple[int, int, _Stretch]] = []  # a heap, by length
        self._unplaced: _Stretch | None = None
        self._recent: dict[tuple[str, bool], deque[int]] = defaultdict(
            lambda: deque(maxlen=_NEIGHBOURS)
        )
        self._ids = count()

    def add_set_up(self, start_ns: int, end_ns: int) -> None:
        kind = StretchKind.SET_UP
        self._write(_Stretch(kind, "", self._thread, start_ns, end_ns, end_ns - start_ns))

    def add(self, samples: Iterable[Sample], steps: Iterable[Step], now_ns: int) -> None:
        """The samples must reach at least as far as the steps do."""
        self._samples += samples
        for sort, alike in groupby(steps, _SORT_OF_STEP):
            run = list(alike)
            _, self._thread, _, _, open_start, found_by = sort
            # Where such a step begins, and whether it is one, is worked out when reading.
            if open_start or found_by in ("run", "error"):
                self._leave_unplaced(run[-1].end_ns)
            # So is the place of steps that were found only after their time had been written.
            elif run := run[bisect_right(run, self._placed_ns, key=_END) :]:
                self._add_alike(run)
            self._has_steps = True
        wait_ns = min(max(self._period_ns(), _SHORTEST_WAIT_NS), _LONGEST_WAIT_NS)
        overdue_ns = now_ns - (wait_ns if self._has_steps else _STARTUP_WAIT_NS)
        if overdue_ns > self._placed_ns:
            if overdue_ns > self._period_end_ns:
                self._end_period()
            self._leave_unplaced(overdue_ns)

    def finish(self, end_ns: int) -> None:
        self._end_period()
        self._leave_unplaced(end_ns)
        self._end_unplaced()

    def _add_alike(self, run: list[Step]) -> None:
        """Steps can be very many, so the unbroken series among them are found in bulk."""
        starts, ends = list(map(_START, run)), list(map(_END, run))
        long = {} if run[0].warmup else self._long_steps(run[0], list(map(sub, ends, starts)))
        gaps = map(_SHORTEST_GAP_NS.__lt__, map(sub, islice(starts, 1, None), ends))
        cuts = {0, len(run), *compress(count(1), gaps), *long, *(index + 1 for index in long)}
        kind = StretchKind.OBSERVED if run[0].observed else StretchKind.USUAL
        kind = StretchKind.WARMUP if run[0].warmup else kind
        self._end_unplaced()
        for first, stop in pairwise(sorted(cuts)):
            if starts[first] - self._placed_ns > _SHORTEST_GAP_NS:
                self._extend(self._pool(StretchKind.BETWEEN, ""), starts[first])
            if first in long:
                self._add_long(run[first], long[first])
                first = stop
            while first < stop:
                last = min(bisect_left(ends, self._period_end_ns, first, stop), stop - 1)
                stretch = self._pool(kind, run[0].stage)
                stretch.add_steps(run[first].number, run[last].number, last + 1 - first)
                self._extend(stretch, ends[last])
                first = last + 1
                if self._placed_ns >= self._period_end_ns:
                    self._end_period()
            if self._placed_ns >= self._period_end_ns:
                self._end_period()
        if kind is StretchKind.WARMUP:
            self._end_period()

    def _long_steps(self, like: Step, lengths: list[int]) -> dict[int, int]:
        """Their places in `lengths`, and the usual length there."""
        recent = self._recent[like.stage, like.observed]
        known, first = [*recent, *lengths], len(recent)
        recent.extend(lengths[-_NEIGHBOURS:])
        # Recording slows a step, so unobserved ones stand in only while there are no others.
        stand_ins = [] if len(known) > 2 else list(self._recent[like.stage, not like.observed])
        found = {}
        for index in compress(count(first), map(_LONG_EXCESS_NS.__lt__, lengths)):
            before = known[max(index - _NEIGHBOURS, 0) : index]
            after = known[index + 1 : index + 1 + _NEIGHBOURS]
            # Longer than both sides: the first steps at a new pace are not long ones.
            sides = [side for side in (before, after) if len(side) > 2]
            if sides := sides or list(filter(None, [before + after + stand_ins])):
                usual_ns = max(map(median_low, sides))
                if known[index] > max(usual_ns * _LONG_FACTOR, usual_ns + _LONG_EXCESS_NS):
                    found[index - first] = usual_ns
        return found

    def _add_long(self, step: Step, usual_ns: int) -> None:
        stretch = _Stretch(StretchKind.LONG, step.stage, step.thread, self._placed_ns)
        stretch.add_steps(step.number, step.number, 1)
        stretch.usual_ns = usual_ns
        self._extend(stretch, step.end_ns)
        heapq.heappush(self._long, (step.end_ns - step.start_ns, next(self._ids), stretch))
        least = heapq.heappop(self._long)[2] if len(self._long) > _MOST_LONG_STEPS else None
        if least is not stretch:
            self.long_step_ends.add(step.end_ns)
        if least:
            rest = self._pool(StretchKind.LONG, least.stage)
            rest.add_steps(least.first_step, least.last_step, 1)
            rest.start_ns = min(rest.start_ns, least.start_ns)
            rest.end_ns = max(rest.end_ns, least.end_ns)
            rest.total_ns += least.total_ns
            rest.counts.take_in(least.counts)

    def _leave_unplaced(self, until_ns: int) -> None:
        while self._placed_ns < until_ns:
            stretch = self._unplaced = self._unplaced or _Stretch(
                StretchKind.UNPLACED, "", self._thread, self._placed_ns
            )
            age_ns = stretch.start_ns - self._start_ns
            full_ns = stretch.start_ns + max(
                _SHORTEST_UNPLACED_NS, int(age_ns * _PERIOD_SHARE_OF_RUN)
            )
            # A sample stands for the time before it, which is long if its thread was kept waiting.
            following = bisect_left(self._samples, full_ns, key=_TIME)
            if following < len(self._samples):
                full_ns = self._samples[following][0]
            self._extend(stretch, min(full_ns, until_ns))
            if self._placed_ns >= full_ns:
                self._end_unplaced()

    def _end_unplaced(self) -> None:
        if self._unplaced:
            self._write(self._unplaced)
            self._unplaced = None

    def _pool(self, kind: StretchKind, stage: str) -> _Stretch:
        key = kind, stage, self._thread
        if key not in self._pooled:
            self._pooled[key] = _Stretch(*key, self._placed_ns)
        return self._pooled[key]

    def _extend(self, stretch: _Stretch, until_ns: int) -> None:
        until_ns = max(until_ns, self._placed_ns)
        inside = bisect_right(self._samples, until_ns, key=_TIME)
        stretch.counts.add(self._samples[:inside], self._last_stacks)
        del self._samples[:inside]
        stretch.total_ns += until_ns - self._placed_ns
        stretch.end_ns = self._placed_ns = until_ns

    def _period_ns(self) -> int:
        age_ns = self._placed_ns - self._start_ns
        return max(_SHORTEST_PERIOD_NS, int(age_ns * _PERIOD_SHARE_OF_RUN))

    def _end_period(self) -> None:
        ended = [*self._pooled.values(), *(stretch for _, _, stretch in self._long)]
        self._pooled, self._long = {}, []
        self._last_stacks.clear()  # threads come and go
        for stretch in sorted(ended, key=_START):
            self._write(stretch)
        self._period_end_ns = self._placed_ns + self._period_ns()

    def _write(self, stretch: _Stretch) -> None:
        number, s = next(self._ids), stretch
        counted = [
            (number, *row) for row in s.counts.rows(self._tree, s.thread, _MOST_STACKS[s.kind])
        ]
        self._rows["pulse_counts"].extend(counted)
        steps, times = (s.first_step, s.last_step, s.steps), (s.start_ns, s.end_ns, s.total_ns)
        self._rows["stretches"].append(
            (number, s.kind, s.stage, s.thread, *steps, *times, s.usual_ns)
        )
