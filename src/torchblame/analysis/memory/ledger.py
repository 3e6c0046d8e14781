"""One process's ledger of one device, and what it says about any instant."""

import polars as pl

from torchblame.analysis.memory.blocks import (
    ALWAYS,
    NEVER,
    in_order,
    live_at,
    live_curve,
    make_blocks,
)
from torchblame.analysis.memory.results import PARTS, Moment, Snapshot
from torchblame.analysis.model.stages import Kind, Linked, Phase
from torchblame.store.schema import NONE, Role

PLACE = ["file", "line", "function"]
_PART_OF_ROLE = {
    Role.PARAMETER: "parameters",
    Role.GRADIENT: "gradients",
    Role.OPTIMIZER_STATE: "optimizer_state",
}


class Ledger:
    def __init__(self, linked: Linked, device: str) -> None:
        self.linked, self.device = linked, device
        self.rank = linked.meta.rank or 0
        # Whether lifetimes are known between windows too.
        self.whole = linked.meta.ledger == "whole" and device == "cpu"
        self.edges = _window_edges(linked.steps.clear() if self.whole else linked.steps)
        self.allocs = in_order(self.table("allocs"))
        # With the blame columns; `module` is the owner of a parameter, its gradient or its state.
        self.blocks = _located(linked, make_blocks(self.allocs, self.table("storages"), self.edges))
        # The CPU allocator's totals count only what was allocated while a profiler ran.
        totals = self.allocs.filter((pl.col("total_bytes") != NONE) & (device != "cpu"))
        self.has_totals = not totals.is_empty()
        self.curve = live_curve(self.blocks, totals)

        columns = ["stage", "step", "start_ns", "end_ns", pl.col("observed").cast(pl.Boolean)]
        self.failed_steps = linked.table("steps").filter(found_by="error").select(columns)
        steps = [linked.steps.select(columns), self.failed_steps]
        self._steps = pl.concat(steps, how="vertical_relaxed").sort("start_ns")

    def table(self, name: str) -> pl.DataFrame:
        ids = (self.linked.names == self.device).fill_null(False).arg_true().to_list()
        return self.linked.table(name).filter(pl.col("device").is_in(ids))

    def step_around(self, time_ns: int) -> pl.DataFrame:
        """That step's row, if any. One that an exception cut short counts here."""
        steps = self._steps
        return steps.filter((steps["start_ns"] <= time_ns) & (steps["end_ns"] >= time_ns)).tail(1)

    def moment(self, time_ns: int, stack: int | None = None) -> Moment:
        """Without a stack, that of the block that was allocated then."""
        if stack is None:
            stack = max(
                self.blocks["stack"].filter(self.blocks["born_ns"] == time_ns), default=NONE
            )
        step = self.step_around(time_ns)
        stage, number = step.select("stage", "step").row(0) if step.height else (None, None)
        place = self.linked.with_lines(pl.DataFrame({"stack": [stack]})).select(PLACE).row(0)
        return Moment(self.rank, stage, number, *place)

    def live_blocks(self, time_ns: int) -> pl.DataFrame:
        """With their lines and `part`, and one more row for what only the totals show."""
        live = self.blocks.filter(pl.col("born_ns") <= time_ns, pl.col("died_ns") > time_ns)
        unknown = live_at(self.curve, pl.Series([time_ns])).item() - live["bytes"].sum()
        if unknown > 0:
            rest = {"bytes": unknown, "owner": self.linked.loop_thread}
            rest |= dict.fromkeys(["stack", "module", "role"], NONE)
            live = pl.concat([live, pl.DataFrame([rest])], how="diagonal_relaxed")
        lines = self.linked.with_lines(live.select("stack"))

        step = self.step_around(time_ns)
        # An unobserved step has no phases, but a module on the stack shows that forward ran.
        forward = (
            (pl.col("phase") == Phase.FORWARD) | (pl.col("kind") == Kind.RECOMPUTE)
            if step["observed"].all()
            else pl.lit(lines["module"] != NONE)
        )
        return live.with_columns(
            *lines.select(PLACE),
            part=pl.when(pl.col("role") != NONE)
            .then(pl.col("role").replace_strict(_PART_OF_ROLE, default="other"))
            .when(forward & (pl.col("born_ns") >= max(step["start_ns"], default=ALWAYS)))
            .then(pl.lit("activations"))
            .otherwise(pl.lit("other")),
        )

    def snapshot(self, live: pl.DataFrame) -> Snapshot:
        parts: dict[str, int | None] = dict.fromkeys(PARTS, 0)
        if not self.linked.process.tables["storages"].num_rows:
            parts |= dict.fromkeys(_PART_OF_ROLE.values())
        parts |= dict(live.group_by("part").agg(pl.sum("bytes")).iter_rows())
        holders = (
            live.group_by(*PLACE, "part")
            .agg(pl.sum("bytes"), blocks=pl.col("born_ns").count())
            .sort("bytes", "file", "line", "part", descending=[True, False, False, False])
        )
        return Snapshot(int(live["bytes"].sum()), parts, holders)


def _window_edges(steps: pl.DataFrame) -> pl.Series:
    """The times, in order, at which a ledger of these steps' windows loses sight of its blocks."""
    # A trace lists no unobserved steps, so there the numbers jump.
    apart = (pl.col("row").diff() > 1) | (
        (pl.col("step").diff() > 1) & (pl.col("stage") == pl.col("stage").shift())
    )
    left = pl.col("end_ns").shift()
    middle = left + (pl.col("start_ns") - left) // 2
    inner = steps.with_row_index("row").filter("observed").select(middle.filter(apart))
    return pl.Series([ALWAYS, *inner.to_series(), NEVER], dtype=pl.Int64)


def _located(linked: Linked, blocks: pl.DataFrame) -> pl.DataFrame:
    made = pl.col("seen")
    if linked.meta.ledger == "whole":
        # Blocks older than the recorder enter the ledger at its start; no line then made them.
        first_op_ns = linked.ops.select(pl.min("start_ns").fill_null(NEVER)).item()
        made &= (pl.col("stack") != NONE) | (pl.col("born_ns") >= first_op_ns)
    fresh = linked.locate(blocks.filter(made).with_columns(time_ns="born_ns")).drop("time_ns")
    older = blocks.filter(~made).with_columns(recorded=False, owner=linked.loop_thread)
    return pl.concat([fresh, older], how="diagonal_relaxed")
