"""`critical_ms` of lines and modules."""

import polars as pl

from torchblame.analysis.replay.model import Replay
from torchblame.analysis.time.modules import with_children
from torchblame.analysis.time.sums import LINE, MODULE

_CRITICAL = pl.col("critical_ms")


def with_critical_time(
    replay: Replay, lines: pl.DataFrame, modules: pl.DataFrame, stacks: pl.DataFrame, steps: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """As a sum over `steps`, like their other times. There is one path through all ranks."""
    if replay.is_blind or not replay.steps:
        unknown = pl.lit(None, pl.Float64).alias("critical_ms")
        return lines.with_columns(unknown), modules.with_columns(unknown)
    path = replay.critical(replay.as_recorded).with_columns(_CRITICAL * steps)
    lines = _added(lines, path, [*LINE, "loop"])
    in_modules = path.filter(process="main").drop_nulls("root")
    in_modules = in_modules.select("rank", "stack", *MODULE, _CRITICAL)
    if in_modules.height:
        in_modules = with_children(in_modules, stacks)
    modules = _added(modules, in_modules, list(MODULE))
    return lines, modules.with_columns(pl.when(pl.col("total_ms").is_not_null()).then(_CRITICAL))


def _added(rows: pl.DataFrame, path: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    sums = path.group_by(keys).agg(_CRITICAL.sum()).cast({key: rows.schema[key] for key in keys})
    rows = rows.join(sums, on=keys, how="left", nulls_equal=True, maintain_order="left")
    # The few steps that are replayed may have spent longer on a line than all did.
    within = pl.when(pl.col("device_ms").is_null(), pl.col("max_ms").is_null()).then("total_ms")
    return rows.with_columns(pl.min_horizontal(_CRITICAL.fill_null(0), within))
