"""Each rank's step, split into its own work and its wait for the others."""

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import PHASES


def missing_ranks(run: Run) -> list[int]:
    """Those of the job that the recording lacks."""
    world = max(meta.world_size or 1 for meta in run.metas)
    present = set(run.ranks["rank"])
    return [rank for rank in range(world) if rank not in present] if len(present) < world else []


def ranks_per_step(run: Run) -> pl.DataFrame:
    """The columns of `Run.ranks`, and one for each phase, which leaves out `wait_ms`."""
    comparison = run.rank_comparison
    steps = pl.col("rank").replace_strict(comparison.recorded_steps, default=1)
    sums = pl.col("wait_ms", "device_busy_ms", "comm_ms", "comm_overlap_ms")
    work = pl.col("total_ms") - pl.col("wait_ms").fill_null(0)
    phases = comparison.phases.group_by("rank").agg(
        work.filter(pl.col("name") == phase).first().alias(phase) for phase in PHASES
    )
    ranks: pl.DataFrame = comparison.table.select("rank", "median_ms", sums / steps)
    return ranks.join(phases, on="rank", how="left", maintain_order="left")
