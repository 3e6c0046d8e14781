"""One process's ledger of one device, and what it says about any instant."""

import polars as pl

from torchblame.analysis.memory.blocks import (
    ALWAYS,
    live_at,
    live_curve,
    make_blocks,
    window_edges,
)
from torchblame.analysis.memory.older import with_older_blocks
from torchblame.analysis.memory.results import PARTS, Moment, Snapshot
from torchblame.analysis.memory.windows import device_rows, is_whole
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Kind, Outline, Phase
from torchblame.store.schema import NONE, Role

PLACE = ["file", "line", "function"]
_PART_OF_ROLE = {
    Role.PARAMETER: "parameters",
    Role.GRADIENT: "gradients",
    Role.OPTIMIZER_STATE: "optimizer_state",
    Role.CUBLAS_WORKSPACE: "cublas_workspace",
}


class Ledger:
    def __init__(
        self,
        process: Outline,
        device: str,
        allocs: pl.DataFrame,
        storages: pl.DataFrame,
        has_census: bool,
    ) -> None:
        """`allocs` are `located`. `has_census` is whether any device's storages were listed."""
        self.process, self.device, self.allocs = process, device, allocs
        self.rank, self._has_census = process.meta.rank or 0, has_census
        self.whole = is_whole(process, device)
        self.edges = window_edges(process.steps.clear() if self.whole else process.steps)
        if device != "cpu" and allocs.is_empty():
            storages = storages.clear()  # its allocator reports nothing, and weights are no peak
        # With the blame columns; `module` is the owner of a parameter, its gradient or its state.
        self.blocks = make_blocks(allocs, storages, self.edges).with_columns(
            pl.col("owner").fill_null(process.loop_thread), pl.col("recorded").fill_null(False)
        )
        # The CPU allocator's totals count only what was allocated while a profiler ran.
        totals = self.allocs.filter((pl.col("total_bytes") != NONE) & (device != "cpu"))
        self.has_totals = not totals.is_empty()
        self.curve = live_curve(self.blocks, totals)

        columns = ["stage", "step", "start_ns", "end_ns", pl.col("observed").cast(pl.Boolean)]
        self.failed_steps = process.table("steps").filter(found_by="error").select(columns)
        steps = [process.steps.select(columns), self.failed_steps]
        self._steps = pl.concat(steps, how="vertical_relaxed").sort("start_ns")

    def table(self, name: str) -> pl.DataFrame:
        return device_rows(self.process, name, self.device)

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
        place = self.process.with_lines(pl.DataFrame({"stack": [stack]})).select(PLACE).row(0)
        return Moment(self.rank, stage, number, *place)

    def live_blocks(self, time_ns: int) -> pl.DataFrame:
        """With their lines and `part`, and one more row for what only the totals show."""
        live = self.blocks.filter(pl.col("born_ns") <= time_ns, pl.col("died_ns") > time_ns)
        total_bytes = live_at(self.curve, pl.Series([time_ns])).item()
        if self.has_totals:
            step_ends = self._steps.filter("observed")["end_ns"]
            live = with_older_blocks(live, self.blocks, time_ns, total_bytes, step_ends)
        unknown = total_bytes - live["bytes"].sum()
        if unknown > 0:
            rest = {"bytes": unknown, "owner": self.process.loop_thread}
            rest |= dict.fromkeys(["stack", "module", "role"], NONE)
            live = pl.concat([live, pl.DataFrame([rest])], how="diagonal_relaxed")
        lines = self.process.with_lines(live.select("stack"))

        step = self.step_around(time_ns)
        # Only an observed step has phases. Elsewhere a module on the stack shows that forward ran.
        has_phases = step["observed"].any() or self._steps.is_empty()
        forward = (
            (pl.col("phase") == Phase.FORWARD) | (pl.col("kind") == Kind.RECOMPUTE)
            if has_phases
            else pl.lit(lines["module"] != NONE)
        )
        if not step["observed"].all():
            live = self._with_likely_gradients(live)
        return live.with_columns(
            *lines.select(PLACE),
            part=pl.when(pl.col("role") != NONE)
            .then(pl.col("role").replace_strict(_PART_OF_ROLE, default="other"))
            .when(forward & (pl.col("born_ns") >= max(step["start_ns"], default=ALWAYS)))
            .then(pl.lit("activations"))
            .otherwise(pl.lit("other")),
        )

    def _with_likely_gradients(self, live: pl.DataFrame) -> pl.DataFrame:
        """No census saw them, but backward made them, and in the size of a parameter."""
        weights = live.filter(role=Role.PARAMETER)["bytes"].value_counts()
        files = gather(self.process.stacks.select("frame_file"), live["stack"]).to_series()
        in_backward = files.str.contains(r"torch[/\\]autograd[/\\]").fill_null(False)
        likely = pl.lit(in_backward) & (pl.col("role") == NONE)
        room = pl.col("bytes").replace_strict(weights["bytes"], weights["count"], default=0)
        fits = pl.col("likely") & (pl.col("likely").cum_sum().over("bytes") <= room)
        role = pl.when(fits).then(int(Role.GRADIENT)).otherwise("role").cast(live["role"].dtype)
        return live.with_columns(likely=likely).with_columns(role=role).drop("likely")

    def snapshot(self, live: pl.DataFrame) -> Snapshot:
        parts: dict[str, int | None] = dict.fromkeys(PARTS, 0)
        if not self._has_census:
            parts |= dict.fromkeys(_PART_OF_ROLE.values())
        parts |= dict(live.group_by("part").agg(pl.sum("bytes")).iter_rows())
        holders = (
            live.group_by(*PLACE, "part")
            .agg(pl.sum("bytes"), blocks=pl.col("born_ns").count())
            .sort("bytes", "file", "line", "part", descending=[True, False, False, False])
        )
        return Snapshot(int(live["bytes"].sum()), parts, holders)
