"""The graphs of one process: drafted a window at a time, and then given one table of activities."""

from dataclasses import dataclass, replace

import polars as pl

from torchblame.analysis.link.compiled import share_out
from torchblame.analysis.model.stages import PHASES, Kind, Linked, Outline, Part
from torchblame.analysis.ranks import reduce_rank
from torchblame.analysis.replay.drafting.choosing import choose_steps
from torchblame.analysis.replay.drafting.collectives import add_collectives
from torchblame.analysis.replay.drafting.draft import Draft
from torchblame.analysis.replay.drafting.host import Host, add_lanes
from torchblame.analysis.replay.drafting.kernels import Kernels
from torchblame.analysis.replay.drafting.streams import add_streams
from torchblame.analysis.replay.drafting.threads import add_threads
from torchblame.analysis.replay.graph import ACTIVITY, SHORT_GAPS, StepGraph
from torchblame.analysis.time.costs import line_keys
from torchblame.analysis.time.short_gaps import ShortGaps
from torchblame.store.schema import NONE, SpanKind


@dataclass
class WindowGraphs:
    graphs: list[StepGraph]
    short_gaps: pl.DataFrame | None  # owner, phase, stack, dur_ns


@dataclass
class ProcessGraphs:
    graphs: list[StepGraph]
    workers: int  # of the DataLoaders that its recorded steps draw on


class _Chosen:
    steps: pl.DataFrame | None = None


def draft_window(linked: Linked) -> Part[WindowGraphs] | None:
    chosen = linked.carried[_Chosen]
    if chosen.steps is None:
        chosen.steps = choose_steps(linked)
    steps = chosen.steps.filter(
        pl.col("start_ns") < linked.end_ns, pl.col("end_ns") > linked.start_ns
    )
    if steps.is_empty():
        return None
    host, collectives = Host(linked), linked.once(reduce_rank).detail.collectives
    has_kernels = (linked.table("kernels")["dur_ns"] >= 0).any() and steps["device"].any()
    kernels = Kernels(linked) if has_kernels else None
    graphs = []
    for step in steps.iter_rows(named=True):
        start, end = max(step["start_ns"], linked.start_ns), min(step["end_ns"], linked.end_ns)
        if end <= start:
            continue
        draft = Draft(start, end, linked.loop_thread)
        paced = step["begin_ns"], step["finish_ns"]
        add_threads(host, draft)
        add_collectives(host, draft, collectives)
        if kernels:
            within = max(paced[0], linked.start_ns), min(paced[1], linked.end_ns)
            add_streams(kernels, draft, step["row"], within, collectives)
        add_lanes(host, draft)
        share = (end - start) / (step["end_ns"] - step["start_ns"])
        measured_ns = round(share * (paced[1] - paced[0]))
        graphs.append(StepGraph(step["step"], step["weight"], share, measured_ns, *draft.tables()))
    return Part(WindowGraphs(graphs, _short_gaps(linked)))


def _short_gaps(linked: Linked) -> pl.DataFrame | None:
    gaps = ShortGaps()
    gaps.add_window(linked)
    if (rows := gaps.shared_out()) is None:
        return None
    keys = ["owner", "phase", "stack", "kind"]
    return rows.select(pl.col(*keys, "dur_ns").cast(pl.Int64)).group_by(keys).sum()


def gather_process(process: Outline, windows: list[WindowGraphs]) -> Part[ProcessGraphs]:
    """Its `stacked` table has, for each `activity`, the `share` of it that is each stack's."""
    graphs = [graph for window in windows for graph in window.graphs]
    if not graphs:
        return Part(ProcessGraphs([], 0))
    known = pl.concat(graph.work.select(ACTIVITY) for graph in graphs).unique(maintain_order=True)
    known = known.with_row_index("activity")
    graphs = [
        replace(
            graph, work=graph.work.join(known, on=ACTIVITY, maintain_order="left").drop(ACTIVITY)
        )
        for graph in graphs
    ]
    rows = _with_short_gaps(known, [w.short_gaps for w in windows if w.short_gaps is not None])
    rows = share_out(process, rows, ["part_of_pool"])
    table = rows.select(
        "activity",
        "lane",
        *line_keys(process),
        process.text(rows["op"]),
        process.text(rows["kernel"]),
        loop=pl.col("owner") == process.loop_thread,
        kind=pl.col("kind").replace_strict({kind: kind.name.lower() for kind in Kind}),
        phase=pl.col("phase").replace_strict(dict(enumerate(PHASES))),
        share="part_of_pool",
    )
    return Part(ProcessGraphs(graphs, _workers(process)), stacked=table)


def _with_short_gaps(known: pl.DataFrame, sampled: list[pl.DataFrame]) -> pl.DataFrame:
    """A thread's short gaps in one phase are shared as the samples in them are."""
    rows = known.with_columns(part_of_pool=1.0)
    if sampled:
        keys = ["owner", "phase"]
        parts = pl.concat(sampled).filter(pl.col("dur_ns") > 0)
        parts = parts.select(
            *keys,
            seen="stack",
            seen_kind="kind",
            seen_share=pl.col("dur_ns") / pl.sum("dur_ns").over(keys),
            stack=pl.lit(SHORT_GAPS, pl.Int64),
        )
        rows = rows.join(parts, on=[*keys, "stack"], how="left").with_columns(
            stack=pl.coalesce("seen", "stack"),
            kind=pl.coalesce("seen_kind", "kind"),
            part_of_pool=pl.col("seen_share").fill_null(1.0),
        )
    return rows.with_columns(pl.col("stack").clip(NONE))


def _workers(process: Outline) -> int:
    loaders = [loader for loader in process.meta.loaders if loader["num_workers"]]
    if not loaders:
        return 0
    fetches = process.table("spans").filter(pl.col("key") != NONE, kind=int(SpanKind.FETCH))
    fetches = fetches.sort("start_ns").join_asof(process.windows, on="start_ns")
    datasets = set(process.text(fetches.filter(pl.col("start_ns") < pl.col("end_ns"))["name"]))
    # Of two loaders of one class, the one with more workers is likelier to be for training.
    counts: dict[object, int] = {}
    for loader in sorted(loaders, key=lambda loader: int(loader["num_workers"] or 0)):
        counts[loader.get("dataset")] = int(loader["num_workers"] or 0)
    return sum(counts[name] for name in datasets & counts.keys()) or max(counts.values())
