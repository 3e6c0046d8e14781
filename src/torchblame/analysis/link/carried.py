"""What linking one window of a process leaves for the next."""

import numpy as np
import polars as pl

from torchblame.analysis.link.events import Events, ints
from torchblame.analysis.link.steps import Steps
from torchblame.analysis.model.intervals import Ints, at
from torchblame.analysis.model.stacks import Stacks
from torchblame.store.schema import OpKind, SpanKind

# A graph may be kept for a second backward, so the latest claims stay even if they were used.
_RECENT_CLAIMS = 50_000
# Graphs that no backward ever runs would otherwise pile up.
_MOST_CLAIMS = 1_000_000


class Forwards:
    """The autograd nodes of earlier windows, for a backward that comes later."""

    def __init__(self) -> None:
        # As `Backward.claims`, with the `stack` and `owner` to blame, and whether it was `used`.
        self.claims: pl.DataFrame | None = None

    def add(self, claims: pl.DataFrame, used_earlier: Ints) -> None:
        """`used_earlier` are rows of the claims so far."""
        if self.claims is not None:
            used = self.claims["used"].to_numpy().copy()
            used[used_earlier] = True
            claims = pl.concat([self.claims.with_columns(used=used), claims])
        recent = pl.int_range(pl.len()) >= pl.len().cast(pl.Int64) - _RECENT_CLAIMS
        self.claims = claims.filter(recent | ~pl.col("used")).tail(_MOST_CLAIMS)


class CallPaths:
    """The table of stacks, whose blamed lines depend on what whole steps run under."""

    def __init__(self, stacks: Stacks) -> None:
        self.stacks = stacks
        self.settled = False  # every window has been seen
        self.blame_moved = False  # a window was linked with lines that no longer hold
        self._loop: set[int] = set()
        self._of_whole_steps: set[int] = set()
        self._unfinished = pl.DataFrame(schema={"step": pl.Int64, "stack": pl.Int64})
        self._table: pl.DataFrame | None = None

    def table(self) -> pl.DataFrame:
        if self._table is None or len(self._table) < len(self.stacks.parent):
            self._table = self.stacks.table(self._loop)
        return self._table

    def see(self, events: Events, steps: Steps, end_ns: int) -> None:
        """Find the stacks that stay on the loop's thread from a step's start to its end."""
        if self.settled or events.meta.role == "worker":
            return
        seen = pl.concat([self._unfinished, _loop_sightings(events, steps)])
        finished = ints(steps.rows, "end_ns")[ints(seen, "step")] <= end_ns
        self._of_whole_steps |= self._shared(seen.filter(finished))
        self._unfinished = seen.filter(~finished).unique()
        loop = self._of_whole_steps | self._shared(self._unfinished)
        if loop != self._loop:
            before, self._loop, self._table = self._table, loop, None
            if before is not None:
                after = self.table()["blamed"].head(len(before))
                self.blame_moved |= not after.equals(before["blamed"])

    def _shared(self, seen: pl.DataFrame) -> set[int]:
        return self.stacks.shared(ints(seen, "step"), ints(seen, "stack")) if len(seen) else set()


def _loop_sightings(events: Events, steps: Steps) -> pl.DataFrame:
    top = (events.parent < 0) & (events.op_kind != OpKind.BACKWARD_TASK)
    fetches = events.spans_of(SpanKind.FETCH)
    start, stack = (
        np.concatenate([ops[top], spans[fetches], samples])
        for ops, spans, samples in (
            [part.when.start for part in (events.ops, events.spans, events.samples)],
            [part.stack for part in (events.ops, events.spans, events.samples)],
        )
    )
    time_ns = events.axis.time(start)
    step = steps.at(time_ns)
    ours = (events.axis.thread(start) == steps.loop_thread) & (stack >= 0)
    ours &= at(steps.rows["recorded"].to_numpy(), step, False) & steps.recorded_at(time_ns)
    return pl.DataFrame({"step": step[ours], "stack": stack[ours]})
