"""One step's memory as a function of the batch size and of what is checkpointed."""

import functools
from bisect import bisect_left
from collections.abc import Collection

import numpy as np
import polars as pl

from torchblame.analysis.memory.ledger import PLACE
from torchblame.analysis.memory.results import PARTS
from torchblame.analysis.model.intervals import Ints
from torchblame.analysis.model.stages import PHASES
from torchblame.analysis.plan.checkpoints import find_calls, outermost, with_checkpoints
from torchblame.analysis.plan.choosing import Modules, cheapest
from torchblame.analysis.plan.results import Holder, Peak
from torchblame.analysis.plan.scaling import Floats, find_scaling
from torchblame.analysis.plan.shapes import Shapes
from torchblame.analysis.plan.step import RecordedStep
from torchblame.analysis.plan.timeline import Ticks, Timeline
from torchblame.analysis.plan.timing import Timing
from torchblame.analysis.time.lines import source_of

LARGEST_BATCH = 2**31 - 1
_MOST_DOUBT = 0.1  # of the likely peak, either way
_MOST_LINES = 20


class MemoryModel:
    def __init__(self, step: RecordedStep, sources: dict[str, str], batch: int | None) -> None:
        """`batch` is the recorded size, if the user has said."""
        self.step, self._sources = step, sources
        self._shapes = shapes = Shapes(step)
        self.has_shapes = step.has_shapes
        found = (batch, "option") if batch else shapes.find_batch()
        self.batch = found[0] if found else None
        self.batch_found_by = found[1] if found else None
        if self.batch:
            shapes.set_batch(self.batch)
        self.scaling = find_scaling(step, shapes)
        self._ticks = Ticks(step)
        self._plain = Timeline.recorded(step, self._ticks)

    @functools.cached_property
    def modules(self) -> Modules:
        return Modules(self.step.linked.modules, find_calls(self.step, self._shapes))

    @functools.cached_property
    def _timing(self) -> Timing:
        return Timing(self.step)

    def _factor(self, batch: int | None) -> float:
        return batch / self.batch if batch and self.batch else 1.0

    def _timeline(self, checkpointed: Collection[int]) -> Timeline:
        if not checkpointed:
            return self._plain
        calls = outermost(self.modules.calls, checkpointed)
        return with_checkpoints(self._plain, self._ticks, calls)

    def peak(self, batch: int | None, checkpointed: Collection[int] = ()) -> Peak:
        timeline, factor = self._timeline(checkpointed), self._factor(batch)
        sizes = self.scaling.at(factor)
        (least, _), (likely, tick), (most, highest_tick) = map(timeline.peak, sizes)
        calls = outermost(self.modules.calls, checkpointed) if checkpointed else []
        modules = list(dict.fromkeys(call.module for call in calls))
        added_ms, added_share = (calls and self._timing.added(calls, factor)) or (None, None)
        names = [self.modules.name(module) for module in modules]
        how = names, self.modules.in_short(modules) if modules else [], added_ms, added_share
        if max(most - likely, likely - least) > _MOST_DOUBT * likely:
            doubtful = self._held(timeline.block[timeline.live(highest_tick)], sizes[2] - sizes[0])
            return Peak(
                batch, None, least, most, None, None, None, None, self._lines(doubtful), *how
            )

        live = timeline.live(tick)
        held = self._held(timeline.block[live], sizes[1])
        parts = dict.fromkeys(PARTS, 0) | dict(held.group_by("part").agg(pl.sum("bytes")).rows())
        last = live[timeline.born[live].argmax()]
        phase, file, line = self.step.blocks["phase", "file", "line"].row(int(timeline.block[last]))
        if not timeline.born[last]:  # the step begins at its highest
            phase, file, line = -1, None, None
        name = "backward" if timeline.recomputed[last] else PHASES[phase]
        return Peak(batch, likely, least, most, name, file, line, parts, self._lines(held), *how)

    def _held(self, blocks: Ints, sizes: Floats) -> pl.DataFrame:
        rows = self.step.blocks.select(*PLACE, "part")[blocks]
        return rows.with_columns(bytes=sizes[blocks].round().astype(np.int64))

    def _lines(self, held: pl.DataFrame) -> list[Holder]:
        lines = (
            held.group_by(*PLACE, "part")
            .agg(pl.sum("bytes"))
            .filter(pl.col("bytes") > 0)
            .sort("bytes", "file", "line", "part", descending=[True, False, False, False])
            .head(_MOST_LINES)
        )
        lines = lines.with_columns(source=source_of(lines, self._sources))
        return [Holder(**row) for row in lines.to_dicts()]

    def largest_batch(self, limit_bytes: int, checkpointed: Collection[int] = ()) -> int:
        """That fits even if all that is in doubt turns out large. 0 if none does."""
        timeline = self._timeline(checkpointed)

        def too_large(batch: int) -> bool:
            return timeline.peak(self.scaling.at(self._factor(batch))[2])[0] > limit_bytes

        return bisect_left(range(1, LARGEST_BATCH + 1), True, key=too_large)

    def cheapest_to_fit(self, batch: int | None, limit_bytes: int, given: set[int]) -> set[int]:
        """What to checkpoint as well as `given`. If nothing is enough, what comes closest."""
        sizes, calls = self.scaling.at(self._factor(batch))[2], self.modules.calls
        saved, cost = dict.fromkeys((c.module for c in calls), 0.0), {c.module: 0.0 for c in calls}
        for call in calls:
            saved[call.module] += sizes[call.saved].sum()
            cost[call.module] += self._timing.cost_ms(call)
        # Like layers differ in time only by noise, so they stay in their order.
        like = {m: (*self.modules.patterns([m]), round(saved[m])) for m in saved}
        usual = pl.DataFrame({"like": list(map(str, like.values())), "ms": list(cost.values())})
        cost = dict(zip(cost, usual.select(pl.median("ms").over("like"))["ms"], strict=True))
        chosen = cheapest(
            self.modules.families(),
            lambda more: self._timeline(given | set(more)).peak(sizes)[0],
            lambda more: sum(
                cost[m] for m in {c.module for c in outermost(calls, [*given, *more])}
            ),
            lambda module: saved[module] / (cost[module] + 1e-6),
            limit_bytes,
        )
        return set(chosen)
