"""Finds calls of a model that build graphs for no backward, and so set the run's peak."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from torchblame.analysis.memory.blocks import ALWAYS
from torchblame.analysis.memory.ledger import Ledger
from torchblame.analysis.memory.results import Saving, SavingKind
from torchblame.analysis.model.stages import Kind, Linked
from torchblame.store.schema import NONE

_FEWEST_BLOCKS = 3
# Backward frees a graph's blocks as slowly as forward made them. A dropped graph's go at once.
_QUICK_SHARE = 0.35


class GraphUse(NamedTuple):
    """Stacks, in observed steps."""

    built: set[int]
    ran_backward: set[int]


def graph_use(linked: Linked) -> GraphUse:
    ops = linked.ops
    built = ops["stack"].filter((ops["kind"] == Kind.FORWARD) & (ops["seq_count"] > 0))
    ran = ops["stack"].filter(ops["kind"].is_in([Kind.BACKWARD, Kind.RECOMPUTE]))
    return GraphUse(set(built.unique()), set(ran.unique()))


def find_idle_graphs(
    ledger: Ledger, time_ns: int, use: GraphUse, floor_bytes: int
) -> Iterator[Saving]:
    """At the run's peak. Memory would still reach `floor_bytes` without them."""
    call_of = _outermost_calls(ledger.process.stacks)
    live = ledger.live_blocks(time_ns)
    peak_bytes = int(live["bytes"].sum())
    # What has outlived a training step is kept by the program, graph or no graph: that is a leak.
    ends = ledger.process.steps.filter(stage=ledger.process.stage)["end_ns"]
    since_ns = max(ends.filter(ends < time_ns).tail(1), default=ALWAYS)
    live = live.filter("seen", pl.col("born_ns") > since_ns, role=NONE)
    live = live.with_columns(call=pl.Series([call_of[s] for s in live["stack"]], dtype=pl.Int64))
    trained, built = ({call_of[s] for s in stacks} for stacks in (use.ran_backward, use.built))
    calls = live.filter(~pl.col("call").is_in([NONE, *trained])).partition_by("call")
    if not calls:
        return
    blocks = max(calls, key=lambda each: int(each["bytes"].sum()))
    call = blocks["call"][0]
    if blocks.height < _FEWEST_BLOCKS or not (
        call in built or _built_unobserved(ledger, blocks, time_ns)
    ):
        return
    held = int(blocks["bytes"].sum())
    needed = int(blocks["bytes"].top_k(2).sum())  # a layer's input and its output
    file, line = ledger.process.stacks.select("file", "line").row(call)
    saving = min(held - needed, peak_bytes - floor_bytes)
    yield Saving(SavingKind.IDLE_GRAPHS, saving, held, peak_bytes, file, line)


def _outermost_calls(stacks: pl.DataFrame) -> list[int]:
    """For each stack, the one that enters its outermost module. The last slot is for NONE."""
    calls = [NONE] * (stacks.height + 1)
    for stack, (parent, module) in enumerate(stacks.select("parent", "module").iter_rows()):
        if module != NONE:
            calls[stack] = stack if calls[parent] == NONE else calls[parent]
    return calls


def _built_unobserved(ledger: Ledger, blocks: pl.DataFrame, time_ns: int) -> bool:
    step = ledger.step_around(time_ns)
    counts = ledger.process.table("graph_nodes").sort("time_ns")
    if step["observed"].any() or counts.is_empty():
        return False
    # A step that built only its usual nodes has no row, unless it follows one that didn't.
    row = min(int(counts["time_ns"].search_sorted(time_ns)), counts.height - 1)
    if step.height and counts["time_ns"][row] != step["end_ns"][0]:
        return False
    usual = counts["nodes"][row - 1] if step.height and row else 0
    born, died = pl.col("born_ns"), pl.col("died_ns")
    # Of a graph for each batch, the last two may be live. The later one is judged.
    half = blocks.sort("born_ns").tail(blocks.height // 2 + 1)
    is_dropped = (died.quantile(0.75) - died.quantile(0.25)) < _QUICK_SHARE * (
        born.quantile(0.75) - born.quantile(0.25)
    )
    has_nodes = counts["nodes"][row] - usual >= blocks.height / 2
    return bool(has_nodes and half.select(is_dropped).item())
