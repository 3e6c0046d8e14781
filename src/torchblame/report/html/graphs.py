"""The page's flame graph, timeline and curves, each cut down to a limit."""

import polars as pl

from torchblame.analysis.breakdowns.steps import spikes, step_history
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.call_tree import CallTree
from torchblame.analysis.time.timeline import CRITICAL, Timeline
from torchblame.report.file_names import short_names
from torchblame.report.html.figures import Row, brief, columns, rows, shortened
from torchblame.report.html.lines import LineIndex
from torchblame.report.html.memory import devices

_CURVE_POINTS = 1500
_SPIKES = 200
_IS_STREAM = pl.col("name").str.starts_with("GPU ")


def flame(run: Run, tree: CallTree, index: LineIndex, limit: int) -> Row:
    """A node that is left out still counts in its parent."""
    schema = {"parent": pl.Int64, "kind": pl.String, "name": pl.String, "file": pl.String}
    costs = {"ms": tree.host_ms, "backward_ms": tree.of_backward(tree.host_ms)}
    if run.device:
        costs |= {
            "device_ms": tree.device_ms,
            "device_backward_ms": tree.of_backward(tree.device_ms),
        }
    nodes = pl.DataFrame(tree.nodes, {**schema, "line": pl.Int64}, orient="row").with_columns(
        pl.Series(cost, tree.with_children(own)) / run.summary.divisor
        for cost, own in costs.items()
    )
    share = pl.max_horizontal((pl.col(cost) / pl.max(cost)).fill_nan(0) for cost in costs)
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
        *costs,
        name=pl.when(pl.col("kind").is_in(["user", "library"]))
        .then(pl.format("{}:{} {}", file, "line", "name"))
        .otherwise("name"),
    )
    return dict.fromkeys(["device_ms", "device_backward_ms"]) | columns(brief(kept))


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
    numbered = kept.with_row_index("event").with_columns(events["cause"])
    cut = numbered.filter(pl.col("before_ns") + pl.col("after_ns") > 0).select(
        "event",
        start_ms=((pl.col("start_ns") - pl.col("before_ns")) / 1e6).round(6),
        ms=(pl.sum_horizontal("before_ns", "dur_ns", "after_ns") / 1e6).round(6),
    )
    far = numbered.filter(pl.col("cause").is_null(), pl.col("cause_name").is_not_null())
    return {
        "step": found.step,
        "ms": events.select((pl.col("start_ms") + pl.col("ms")).max()).item(),
        "ranks_left_out": found.ranks_left_out,
        "workers_left_out": found.workers_left_out,
        "cut": cut.to_dicts(),
        "far_causes": far.select(
            "event", name=shortened(pl.col("cause_name")), step="cause_step"
        ).to_dicts(),
        "critical": numbered.filter("critical")["event"].to_list(),
        "left_out": dropped.height,
        "left_out_below_ms": dropped.select(pl.max("dur_ns").fill_null(0) / 1e6).item(),
        "tracks": tracks.with_columns(
            stream=_IS_STREAM, path=pl.col("name") == CRITICAL
        ).to_dicts(),
        "names": names.to_list(),
        "kinds": kinds.to_list(),
        "events": columns(events),
    }


def longest_spikes(run: Run) -> pl.DataFrame:
    return spikes(run).sort(-pl.col("line_ms"), "step").head(_SPIKES)


def history(run: Run, index: LineIndex) -> Row:
    steps = step_history(run)
    memory = []
    for device in devices(run):
        curve = device.run_curve.select("step", "live_bytes", "peak_bytes").drop_nulls("live_bytes")
        if (curve["live_bytes"] > 0).any():
            size = pl.coalesce("peak_bytes", "live_bytes")
            memory.append({"device": device.device, **columns(_extremes(curve, size))})
    long = longest_spikes(run)
    return {
        **columns(brief(_extremes(steps, pl.col("ms")))),
        "spikes": rows(long.select("step", "line_ms", index.ids(long))),
        "memory": memory,
    }


def _extremes(steps: pl.DataFrame, value: pl.Expr) -> pl.DataFrame:
    """Of a long run, the highest and lowest step of each stretch, so that no spike is lost."""
    row = pl.int_range(pl.len())
    stretch = pl.col("row") * (_CURVE_POINTS // 2) // max(steps.height, _CURVE_POINTS // 2)
    extreme = ((row == value.arg_max()) | (row == value.arg_min())).over(stretch)
    ends = (row < 10) | (row == pl.len() - 1)
    return steps.sort("step").with_columns(row=row).filter(extreme | ends).drop("row")
