"""The page's flame graph, timeline and curves, each cut down to a limit."""

import polars as pl

from torchblame.analysis.breakdowns.steps import step_history
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.call_tree import CallTree
from torchblame.analysis.time.timeline import Timeline
from torchblame.report.file_names import short_names
from torchblame.report.html.figures import Row, brief, columns, shortened
from torchblame.report.html.lines import LineIndex
from torchblame.report.html.memory import devices

_CURVE_POINTS = 1500


def flame(run: Run, tree: CallTree, index: LineIndex, limit: int) -> Row:
    """A node that is left out still counts in its parent."""
    schema = {"parent": pl.Int64, "kind": pl.String, "name": pl.String, "file": pl.String}
    nodes = pl.DataFrame(tree.nodes, {**schema, "line": pl.Int64}, orient="row").with_columns(
        ms=pl.Series(tree.with_children(tree.host_ms)) / run.summary.divisor,
        device_ms=pl.Series(tree.with_children(tree.device_ms)) / run.summary.divisor,
    )
    share = pl.max_horizontal(
        (pl.col(cost) / pl.max(cost)).fill_nan(0) for cost in ("ms", "device_ms")
    )
    # No child outweighs its parent, and ties go to the earlier row, so parents are kept.
    nodes = nodes.with_row_index("id").filter((-share).rank("ordinal") <= limit)
    names = short_names(nodes["file"].drop_nulls().unique().to_list())
    file = pl.col("file").replace_strict(names, default=None, return_dtype=pl.String)
    kept = nodes.select(
        pl.col("parent").replace_strict(
            nodes["id"].cast(pl.Int64), range(nodes.height), default=-1
        ),
        "kind",
        index.ids(nodes),
        "ms",
        "device_ms",
        name=pl.when(pl.col("kind").is_in(["user", "library"]))
        .then(pl.format("{}:{} {}", file, "line", "name"))
        .otherwise("name"),
    )
    return columns(brief(kept)) | ({} if run.device else {"device_ms": None})


def timeline(found: Timeline, index: LineIndex, limit: int) -> Row:
    slices = found.slices.with_row_index("row")
    longest = pl.col("dur_ns").rank("ordinal", descending=True) <= limit
    kept, dropped = slices.filter(longest), slices.filter(~longest)
    tracks = kept.select("group", name="track").unique(maintain_order=True)
    files = short_names(kept["file"].drop_nulls().unique().to_list())
    file = pl.col("file").replace_strict(files, default=None, return_dtype=pl.String)
    kept = kept.with_columns(
        name=shortened(pl.coalesce("name", pl.format("{}:{}", file, "line"), pl.lit("")))
    )
    names, kinds = (kept[column].unique(maintain_order=True) for column in ("name", "kind"))
    ids = {id: row for row, id in enumerate(kept["id"]) if id is not None}
    events = kept.select(
        "depth",
        index.ids(kept),
        track=pl.struct("group", "track").rle_id(),
        start_ms=(pl.col("start_ns") / 1e6).round(6),
        ms=(pl.col("dur_ns") / 1e6).round(6),
        name=pl.col("name").replace_strict(names, range(len(names))),
        kind=pl.col("kind").replace_strict(kinds, range(len(kinds))),
        cause=pl.col("cause").replace_strict(ids, default=None, return_dtype=pl.Int64),
    )
    return {
        "step": found.step,
        "ms": events.select((pl.col("start_ms") + pl.col("ms")).max()).item(),
        "all_processes": found.whole,
        "left_out": dropped.height,
        "left_out_below_ms": dropped.select(pl.max("dur_ns").fill_null(0) / 1e6).item(),
        "tracks": tracks.with_columns(stream=pl.col("name").str.starts_with("GPU ")).to_dicts(),
        "names": names.to_list(),
        "kinds": kinds.to_list(),
        "events": columns(events),
    }


def history(run: Run) -> Row:
    steps = step_history(run)
    memory = []
    for device in devices(run):
        curve = device.run_curve.select("step", "live_bytes", "peak_bytes").drop_nulls("live_bytes")
        if (curve["live_bytes"] > 0).any():
            size = pl.coalesce("peak_bytes", "live_bytes")
            memory.append({"device": device.device, **columns(_extremes(curve, size))})
    return {**columns(brief(_extremes(steps, pl.col("ms")))), "memory": memory}


def _extremes(steps: pl.DataFrame, value: pl.Expr) -> pl.DataFrame:
    """Of a long run, the highest and lowest step of each stretch, so that no spike is lost."""
    row = pl.int_range(pl.len())
    stretch = pl.col("row") * (_CURVE_POINTS // 2) // max(steps.height, _CURVE_POINTS // 2)
    extreme = ((row == value.arg_max()) | (row == value.arg_min())).over(stretch)
    ends = (row < 10) | (row == pl.len() - 1)
    return steps.sort("step").with_columns(row=row).filter(extreme | ends).drop("row")
