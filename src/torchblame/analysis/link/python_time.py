"""Gives the time outside operators to stacks.

How long the gaps between operators are is known exactly. Samples only say who used them.
"""

from typing import NamedTuple

import numpy as np

from torchblame.analysis.link.backward import Backward
from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.link.phases import Phases, engine_work
from torchblame.analysis.link.steps import Steps
from torchblame.analysis.model.intervals import (
    LONG_NS,
    Flags,
    Intervals,
    Ints,
    at,
    cut,
    subtract,
    sum_by,
    union,
)
from torchblame.store.schema import NONE, SpanKind


class Pieces(NamedTuple):
    start: Ints  # on the axis
    dur_ns: Ints
    sample: Ints  # NONE for unexplained time
    placed: Flags

    @property
    def when(self) -> Intervals:
        return Intervals(self.start, self.start + self.dur_ns * self.placed)

    def pick(self, rows: Ints | Flags) -> "Pieces":
        return Pieces(self.start[rows], self.dur_ns[rows], self.sample[rows], self.placed[rows])


class Short(NamedTuple):
    gaps: Intervals
    before: Ints  # the stack of the operator that ends where each gap begins
    after: Ints
    sample: Ints  # those that fell in a gap
    gap_of_sample: Ints


def join(*parts: Pieces) -> Pieces:
    return Pieces(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _placed(when: Intervals, sample: Ints) -> Pieces:
    return Pieces(when.start, when.length, sample, np.ones(len(sample), dtype=bool))


class Gaps:
    """The time between operators, in the recorded steps."""

    def __init__(self, events: Events, backward: Backward, steps: Steps) -> None:
        self._events, self._loop = events, steps.loop_thread
        busy = union(backward.busy, engine_work(events, backward, self._loop))
        # A fetch or a region begins and ends at a known moment, so no sample reaches across it.
        marks = events.spans.when.pick(~events.spans_of(SpanKind.GC)).edges()
        steps_seen = self._windows(steps, backward)
        windows = cut(steps_seen, marks)
        gaps, samples = subtract(windows, busy), events.samples.when
        if events.meta.lines == "traced":
            pieces = cut(gaps, samples.edges())
            self._exact = _placed(pieces, samples.covering(pieces.start))
            self._pooled, self._in_short = gaps.pick(np.arange(0)), np.arange(0)
            return
        gap = gaps.covering(samples.start)
        in_long = at(gaps.length >= LONG_NS, gap, False)
        self._exact = self._divide(gaps, gap[in_long], np.flatnonzero(in_long))
        pooled = np.ones(len(gaps.start), dtype=bool)
        # Another thread may not have existed in a gap that is long, or at the edge of a step.
        doubtful = (gaps.length >= LONG_NS) | np.isin(gaps, steps_seen.edges()).any(axis=0)
        pooled[doubtful & (events.axis.thread(gaps.start) != self._loop)] = False
        pooled[gap[gap >= 0]] = True
        pooled[gap[in_long]] = False
        self._pooled, self._in_short = gaps.pick(pooled), np.flatnonzero((gap >= 0) & ~in_long)

    def sightings(self) -> Pieces:
        """What is known before the phases are: pieces of long gaps, and instants in short ones."""
        instants = self._events.samples.when.start[self._in_short]
        return join(self._exact, _placed(Intervals(instants, instants), self._in_short))

    def pieces(self, phases: Phases) -> Pieces:
        exact = self._exact.pick(self._exact.dur_ns > 0)
        exact = exact.pick(np.argsort(exact.start, kind="stable"))
        split = cut(exact.when, phases.edges)
        exact = _placed(split, exact.sample[exact.when.covering(split.start)])
        if self._events.meta.lines == "sampled":
            return exact
        short = cut(self._pooled, phases.edges)
        return join(exact, _placed(short, np.full(len(short.start), NONE)))

    def short(self, phases: Phases) -> "Short":
        """What `pieces` leaves out: the gaps with too few samples each to be divided."""
        events = self._events
        if events.meta.lines != "sampled":
            none = np.arange(0)
            return Short(self._pooled.pick(none), none, none, none, none)
        gaps, top = cut(self._pooled, phases.edges), events.parent < 0
        ops, stack = events.ops.when.pick(top), events.ops.stack[top]
        before, after = (at(stack, ops.covering(edge)) for edge in (gaps.start - 1, gaps.end))
        gap = gaps.covering(events.samples.when.start[self._in_short])
        return Short(gaps, before, after, self._in_short, gap)

    def _windows(self, steps: Steps, backward: Backward) -> Intervals:
        """The recorded steps, on the loop's thread and on each thread that was seen in them."""
        events, axis = self._events, self._events.axis
        start, end = ints(steps.windows, "start_ns"), ints(steps.windows, "end_ns")
        threads, rows = [np.full(len(start), self._loop)], [np.arange(len(start))]
        if events.meta.role == "main":
            seen = events.samples.rows.select("thread", "start_ns", "dur_ns")
            for (thread,), samples in seen.partition_by("thread", as_dict=True).items():
                if thread != self._loop and thread not in backward.engine_threads:
                    last = samples["start_ns"][-1] + samples["dur_ns"][-1]
                    rows.append(np.flatnonzero((end > samples["start_ns"][0]) & (start <= last)))
                    threads.append(np.full(len(rows[-1]), thread))
        thread, row = np.concatenate(threads), np.concatenate(rows)
        windows = Intervals(axis.place(thread, start[row]), axis.place(thread, end[row]))
        return windows.pick(np.argsort(windows.start, kind="stable"))

    def _divide(self, gaps: Intervals, gap: Ints, sample: Ints) -> Pieces:
        """Each moment of a long gap goes to the nearest sample in it."""
        samples = self._events.samples.when.pick(sample)
        time, tick = samples.start, samples.length
        start, end = gaps.start[gap], gaps.end[gap]
        inner = np.flatnonzero(gap[1:] == gap[:-1])
        start[inner + 1] = end[inner] = (time[inner] + time[inner + 1]) // 2
        # Only the loop's thread is known to exist for the whole gap.
        other = self._events.axis.thread(time) != self._loop
        next_tick = np.r_[tick[1:], tick[-1:]]
        start = np.where(other & (time - start > tick), time - tick // 2, start)
        end = np.where(other & (end - time > np.maximum(tick, next_tick)), time + tick // 2, end)
        return _placed(Intervals(start, end), sample)


def inside_ops(events: Events, steps: Steps) -> tuple[Pieces, Ints]:
    """Python that an operator ran itself (a hook, a custom Function), and that operator."""
    samples = events.samples.when
    sample = np.flatnonzero(events.innermost_op(samples.start) >= 0)
    if events.meta.lines == "traced" and len(sample):
        when = cut(samples.pick(sample), events.ops.when.edges())
        pieces = _placed(when, samples.covering(when.start))
    else:
        pieces = Pieces(
            samples.start[sample], samples.length[sample], sample, np.zeros_like(sample, bool)
        )
    op = events.innermost_op(pieces.start)
    depth = at(events.stacks.depth, events.samples.stack[pieces.sample], 0)
    deeper = depth > at(events.stacks.depth, at(events.ops.stack, op), 0)
    # After a graph break, the rest of a function stands in the place of its beginning.
    resumed = at(events.stacks.frames_where("resumes"), events.samples.stack[pieces.sample], False)
    deeper |= resumed & (events.samples.stack[pieces.sample] != at(events.ops.stack, op))
    keep = (op >= 0) & deeper & steps.recorded_at(events.axis.time(pieces.start))
    return pieces.pick(keep), op[keep]


def carve(pieces: Pieces, op: Ints, self_ns: Ints, alike: Ints) -> tuple[Ints, Ints]:
    """The pieces' durations, and what is left of each operator's self time.

    A sample that hits a short operator stands for all those that no sample hit, so short operators
    with the same `alike` pay together. Nothing pays more than it has.
    """
    if not len(op):
        return pieces.dur_ns, self_ns
    size = len(self_ns)
    alone = (self_ns >= LONG_NS) | pieces.placed.any()
    _, group = np.unique(alike, return_inverse=True)
    pool = np.where(alone, np.arange(size), size + group)
    claim = np.minimum(pieces.dur_ns, np.maximum(self_ns[op], LONG_NS))
    available, claimed = sum_by(pool, self_ns, 2 * size), sum_by(pool[op], claim, 2 * size)
    paid = np.minimum(available, claimed)
    durations = claim * (paid[pool[op]] / claimed[pool[op]].clip(1))
    left = self_ns * (1 - paid[pool] / available[pool].clip(1))
    return durations.round().astype(np.int64), left.round().astype(np.int64)
