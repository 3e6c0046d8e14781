"""A process's steps and spans, arranged so that a trace viewer can nest them."""

from collections import defaultdict

import polars as pl

from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Linked
from torchblame.analysis.time.timeline import free_rows
from torchblame.report.exports.trace_tables import in_windows
from torchblame.store.schema import NONE, SpanKind

FETCH_PREFIX = "enumerate(DataLoader)#"


def ranges(linked: Linked) -> pl.DataFrame:
    """thread, name, start_ns, dur_ns, stack, and `row`: 0 on the thread itself, else beside it.

    Viewers drop a slice that overlaps another without nesting, and regions are free to do that.
    """
    steps = linked.steps.filter(
        "recorded", linked.owns(pl.col("start_ns")), linked.meta.role == "main"
    )
    if not linked.meta.whole_run:
        steps = steps.filter(pl.col("found_by") != "run")
    steps = steps.select(
        "thread",
        "start_ns",
        "end_ns",
        name=pl.format("ProfilerStep#{}", "step"),
        stack=NONE,
        is_step=True,
    )
    rows = pl.concat([steps, _spans(linked)], how="diagonal_relaxed")
    rows = rows.with_columns(dur_ns=pl.col("end_ns") - pl.col("start_ns"))
    rows = rows.sort("thread", "start_ns", -pl.col("dur_ns"), maintain_order=True)
    fits = _nested(rows, pl.col("is_step") | ~(_cuts_operator(linked, rows) | _cuts(rows, steps)))
    beside = rows.filter(~fits).partition_by("thread")
    beside = [part.with_columns(free_rows(part) + 1) for part in beside]
    return pl.concat([rows.filter(fits).with_columns(row=0), *beside], how="vertical_relaxed")


def _spans(linked: Linked) -> pl.DataFrame:
    spans = in_windows(linked, linked.table("spans"))
    # torch's own range for a fetch says again what our FETCH span says.
    spans = spans.filter(~linked.text(spans["name"]).str.starts_with(FETCH_PREFIX).fill_null(False))
    text, kind = pl.lit(linked.text(spans["name"]).fill_null("")), pl.col("kind")
    name = (
        pl.when(kind == SpanKind.FETCH)
        .then(FETCH_PREFIX + text.replace("", "DataLoader") + ".__next__")
        .when(text != "")
        .then(text)
        .when(kind == SpanKind.OWN)
        .then(pl.lit("torchblame"))
        .otherwise(kind.replace_strict({k: k.name.lower() for k in SpanKind}, default="range"))
    )
    windows = linked.windows
    first, last = windows.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    window = windows["end_ns"].search_sorted(spans["start_ns"], "right")
    # The optimizer's range closes just after the hook that ends the step.
    limit = pl.when(name.str.starts_with("Optimizer.")).then(windows["end_ns"].gather(window))
    return spans.select(
        "thread",
        "stack",
        name=name,
        start_ns=pl.col("start_ns").clip(first),
        end_ns=(pl.col("start_ns") + pl.col("dur_ns").clip(0)).clip(None, limit.otherwise(last)),
        is_step=False,
    )


def _crosses(start: pl.DataFrame, end: pl.DataFrame) -> pl.Expr:
    """Given what is open at each range's start and at its end, whether it nests with neither."""
    begin, finish = pl.col("start_ns"), pl.col("end_ns")
    left = (begin > start["start_ns"]) & (begin < start["end_ns"]) & (finish > start["end_ns"])
    right = (finish < end["end_ns"]) & (finish > end["start_ns"]) & (begin < end["start_ns"])
    return left.fill_null(False) | right.fill_null(False)


def _cuts_operator(linked: Linked, rows: pl.DataFrame) -> pl.Expr:
    ops = linked.ops.select("start_ns", end_ns=pl.col("start_ns") + pl.col("dur_ns"))
    edges = (rows.select("thread", time_ns=edge) for edge in ("start_ns", pl.col("end_ns") - 1))
    return _crosses(*(gather(ops, linked.locate(edge)["op"]) for edge in edges))


def _cuts(rows: pl.DataFrame, steps: pl.DataFrame) -> pl.Expr:
    at = (steps["start_ns"].search_sorted(rows[edge], "right") for edge in ("start_ns", "end_ns"))
    around = [gather(steps, row.cast(pl.Int64) - 1) for row in at]
    return _crosses(*around) & pl.col("thread").is_in(steps["thread"].unique().to_list())


def _nested(rows: pl.DataFrame, allowed: pl.Expr) -> pl.Series:
    """Of the allowed rows, those that nest with the ones kept before them."""
    kept = []
    ends: dict[int, list[int]] = defaultdict(list)
    for thread, start, end, may in rows.select("thread", "start_ns", "end_ns", may=allowed).rows():
        open_ends = ends[thread]
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        kept.append(may and (not open_ends or end <= open_ends[-1]))
        if kept[-1]:
            open_ends.append(end)
    return pl.Series(kept, dtype=pl.Boolean)
