"""Patterns in the order of a window's operators."""

from typing import NamedTuple

import polars as pl

from torchblame.analysis.device.join import enclosing, name_matches
from torchblame.analysis.model.stages import Kind, Linked, Outline, Phase
from torchblame.store.schema import NONE

SHORTEST_CHAIN = 4
_ELEMENTWISE = (
    "^aten::(add|sub|rsub|mul|div|true_divide|neg|abs|pow|square|sqrt|rsqrt|reciprocal|exp|expm1|"
    "log|log1p|sin|cos|tanh|erf|sigmoid|relu|leaky_relu|gelu|silu|softplus|clamp|clamp_min|"
    "clamp_max|minimum|maximum|where|masked_fill|lerp|addcmul|addcdiv|gt|ge|lt|le|sign|"
    "mean|sum|var|std)_?$"
)
# They launch nothing, or only cast, so they neither lengthen a chain nor end it.
_PASSED_OVER = (
    "^aten::(view|view_as|reshape|expand|expand_as|t|transpose|permute|squeeze|unsqueeze|flatten|"
    "slice|select|split|chunk|unbind|detach|alias|to|type_as|result_type|contiguous|dropout)$"
)
_DDP_HOOK, _ALL_REDUCE = "torch::autograd::AccumulateGrad", "^c10d::allreduce_"
_TRAINING_STAGES = ("train", "rollout")

_KIND = pl.col("kind")
_REDUCTIONS = pl.Schema({"stack": pl.Int32, "passes": pl.UInt32, "updates": pl.UInt32})


class Seen(NamedTuple):
    """In one window."""

    chains: pl.DataFrame  # stack, calls, length
    graphs: pl.DataFrame  # step, stack, nodes
    backward_steps: pl.Series
    backward_stacks: pl.Series
    reductions: pl.DataFrame  # stack, passes, updates


def look_at(linked: Linked) -> Seen:
    evaluating = _evaluation_steps(linked)["row"]
    ops = linked.ops if len(evaluating) else linked.ops.clear()
    own = linked.owns(pl.col("start_ns")) & (pl.col("step") != NONE)
    backward = ops.lazy().filter(own, _KIND == Kind.BACKWARD).select("step", "stack").collect()
    graphs = (
        ops.lazy()
        .filter(own, _KIND == Kind.FORWARD, pl.col("seq_count") > 0)
        .filter(pl.col("step").is_in(evaluating.implode()))
        .select("step", "stack", node=pl.int_ranges("seq", pl.col("seq") + pl.col("seq_count")))
        .group_by("step", "stack")
        # An operator and those around it may all claim a node.
        .agg(nodes=pl.col("node").list.explode(empty_as_null=False).n_unique())
    )
    steps, stacks = (column.unique() for column in backward)
    return Seen(_chains(linked), graphs.collect(), steps, stacks, _reductions(linked))


def summed(process: Outline, windows: list[Seen]) -> dict[str, pl.DataFrame]:
    def sums(tables: list[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(tables).group_by("stack").sum().sort("stack")

    reductions = sums([window.reductions for window in windows])
    return {
        "chains": sums([window.chains for window in windows]),
        "idle_graphs": _idle_graphs(process, windows),
        "reductions": reductions.select("stack", passes=pl.col("passes") / pl.col("updates")),
    }


def _chains(linked: Linked) -> pl.DataFrame:
    is_member = name_matches(linked, _ELEMENTWISE)
    return (
        linked.ops.lazy()
        .filter("recorded", "outermost", _KIND == Kind.FORWARD, ~name_matches(linked, _PASSED_OVER))
        .filter(thread=linked.loop_thread, phase=Phase.FORWARD)
        .select("stack", "name", "step", chain=(~is_member).cum_sum())
        .filter(is_member)
        .with_columns(length=pl.len().over("chain", "step").cast(pl.Int64))
        .filter(pl.col("length") >= SHORTEST_CHAIN)
        .group_by("stack")
        .agg(pl.sum("length"), calls=pl.len())
        .collect()
    )


def _evaluation_steps(process: Outline) -> pl.DataFrame:
    steps = process.steps.with_columns(row=pl.int_range(pl.len()))
    # A trace numbers every operator, whether or not it made a node.
    is_evaluation = ~pl.col("stage").is_in(_TRAINING_STAGES) & process.meta.whole_run
    return steps.filter(is_evaluation).select("row", "stage", "observed")


def _idle_graphs(process: Outline, windows: list[Seen]) -> pl.DataFrame:
    steps = _evaluation_steps(process)
    differentiates = pl.col("row").is_in(pl.concat(w.backward_steps for w in windows).implode())
    steps = steps.filter(~differentiates.any().over("stage"))
    steps = steps.with_columns(steps=pl.len().over("stage"), seen=pl.sum("observed").over("stage"))
    # A loss may be summed over a loader's batches, and have its backward in a later step.
    is_used = pl.col("stack").is_in(pl.concat(w.backward_stacks for w in windows).implode())
    return (
        pl.concat(window.graphs for window in windows)
        .with_columns(row=pl.col("step").cast(pl.Int64))
        .join(steps.filter("observed"), on="row")
        .filter(~is_used.any().over("stage"))
        .group_by("stack", "stage")
        .agg(nodes=pl.sum("nodes") / pl.first("seen"), steps=pl.first("steps"))
        .sort("stack", "stage")
    )


def _reductions(linked: Linked) -> pl.DataFrame:
    """Other all-reduces in backward, as of `SyncBatchNorm`, are needed in every pass."""
    calls = linked.ops.filter("recorded", _KIND == Kind.BACKWARD, name_matches(linked, _ALL_REDUCE))
    if calls.is_empty():
        return pl.DataFrame(schema=_REDUCTIONS)
    is_hook = linked.ops.select(name_matches(linked, _DDP_HOOK)).to_series().to_numpy()
    by_ddp = enclosing(linked, calls["parent"], is_hook) != NONE
    phase = pl.col("phase")
    counts = linked.phases.sort("start_ns").select(
        "start_ns",
        forwards=(phase == Phase.FORWARD).cum_sum(),
        update=(phase == Phase.OPTIMIZER).cum_sum(),
    )
    calls = calls.select("start_ns", "step", "stack").filter(by_ddp).sort("start_ns")
    each = calls.join_asof(counts, on="start_ns").group_by("stack", "step", "update")
    passes = each.agg(passes=pl.n_unique("forwards"))
    return passes.group_by("stack").agg(pl.sum("passes"), updates=pl.len())
