"""`critical_ms` of lines and modules."""

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.time.modules import with_children
from torchblame.analysis.time.sums import LINE, MODULE

_CRITICAL, _TOTAL = pl.col("critical_ms"), pl.col("total_ms")


def with_critical_time(run: Run) -> tuple[pl.DataFrame, pl.DataFrame]:
    """`Run.lines` and `Run.modules`. It is a sum over the recorded steps, like their other times,
    but no mean over ranks: there is one path through them all."""
    replay = run.replay
    if replay.is_blind or not replay.steps:
        unknown = pl.lit(None, pl.Float64).alias("critical_ms")
        return run.lines.with_columns(unknown), run.modules.with_columns(unknown)
    scales = _scales(run)
    path = _joined(replay.with_critical(replay.as_recorded), scales, [*LINE])
    path = path.with_columns(_CRITICAL * pl.col("scale").fill_null(1) * run.summary.divisor)

    lines = _added(run.lines, path, [*LINE, "loop"])
    unseen = _joined(lines.select(LINE), scales, [*LINE])["unseen"].fill_null(False)
    lines = lines.with_columns(pl.when(~unseen).then(_CRITICAL.fill_null(0)))

    in_modules = path.filter(process="main").drop_nulls("root")
    in_modules = in_modules.select("rank", "stack", *MODULE, _CRITICAL)
    if in_modules.height:
        in_modules = with_children(in_modules, run.stacks)
    return lines, _added(run.modules, in_modules, [*MODULE])


def _scales(run: Run) -> pl.DataFrame:
    """Where only some recorded steps are replayed, the loop's lines may take longer in the others.

    Each has the `scale` from those to all, or is `unseen` in them.
    """
    weights = run.replay.step_weights
    recorded = run.steps.filter("recorded")["step"].n_unique()
    # A host that runs ahead waits on any line, so its time there says little.
    lines = run.lines.filter("loop", process="main").select(*LINE, "total_ms")
    lines = lines.filter(_TOTAL > 0, pl.lit(len(weights) < recorded and run.device is None))
    weight = pl.col("step").replace_strict(weights, default=0.0, return_dtype=pl.Float64)
    replayed = run.step_lines.group_by(LINE).agg(replayed_ms=(_TOTAL * weight).sum())
    replayed_ms = pl.col("replayed_ms").fill_null(0) * run.summary.divisor
    return _joined(lines, replayed, [*LINE]).select(
        *LINE, scale=pl.when(replayed_ms > 0).then(_TOTAL / replayed_ms), unseen=replayed_ms == 0
    )


def _joined(rows: pl.DataFrame, more: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    more = more.cast({key: rows.schema[key] for key in keys})
    return rows.join(more, on=keys, how="left", nulls_equal=True, maintain_order="left")


def _added(rows: pl.DataFrame, path: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    rows = _joined(rows, path.group_by(keys).agg(_CRITICAL.sum()), keys)
    # With one rank and no device, no more of a line can be critical than there is of it.
    most = pl.when(pl.col("device_ms").is_null(), pl.col("max_ms").is_null()).then(_TOTAL)
    return rows.with_columns(critical_ms=pl.when(most < _CRITICAL).then(most).otherwise(_CRITICAL))
