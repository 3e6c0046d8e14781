"""The step's critical path, by where it runs."""

import polars as pl

from torchblame.analysis.model.run import Run


def critical_lanes(run: Run) -> pl.DataFrame | None:
    """rank, lane and ms of the mean replayed step. None where the path is unknown."""
    replay = run.replay
    if replay.is_blind or not replay.steps:
        return None
    path = replay.critical(replay.as_recorded)
    sums = path.group_by("rank", "lane").agg(ms=pl.sum("critical_ms"))
    return sums.sort(-pl.col("ms"), "rank", "lane")
