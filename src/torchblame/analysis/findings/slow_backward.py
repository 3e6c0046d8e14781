"""A line whose backward costs far more than its forward."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings import slowing_down
from torchblame.analysis.findings.facts import (
    LINE,
    ON_THE_BACKWARD_CALL,
    Facts,
    Finding,
    Row,
    largest,
)
from torchblame.analysis.model.wording import duration, number
from torchblame.analysis.replay.changes import BACKWARD, ON_DEVICE, ON_LOOP, Change, on_line

ID = "slow-backward"

_USUAL_RATIO = 2
# Indexing has a sure cure. Other lines must stand well clear of convolutions, which reach 6.
_INDEXING_RATIO, _INDEXING_SHARE, _FEWEST_INDEXINGS = 4, 0.1, 4
_OTHER_RATIO, _OTHER_SHARE, _OTHER_LEAST_MS = 10, 0.3, 3.0

_SLICES = ("SelectBackward", "SliceBackward")
_GATHERS = ("IndexBackward", "IndexSelectBackward", "GatherBackward", "TakeBackward")
_WRITES = ("torch::autograd::CopySlices", "IndexPutBackward")
_FIXES = {
    _SLICES: (
        "Each index makes a gradient the size of the whole tensor: split the tensor once with "
        "`unbind` or `split`, and loop over the pieces."
    ),
    _GATHERS: (
        "Each lookup makes a gradient the size of the whole tensor: gather all the indices in one "
        "call, or use `nn.Embedding(sparse=True)`."
    ),
    _WRITES: (
        "Each assignment copies the whole tensor's gradient: collect the pieces in a list and "
        "`torch.stack` them once."
    ),
    ("EmbeddingBackward", "EmbeddingBagBackward"): (
        "The gradient is as large as the whole table: pass `sparse=True`, with an optimizer that "
        "takes sparse gradients (SGD, SparseAdam, Adagrad)."
    ),
}
_USUAL_FIX = "Detach the inputs that need no gradient, or find another operator for the job."


def find(facts: Facts) -> Iterator[Finding]:
    # What stays on the `.backward()` call has no forward to compare with.
    costs = facts.costs.filter(~ON_THE_BACKWARD_CALL)
    forward = pl.col("op_ms") + pl.col("python_ms")
    backward = pl.col("backward_ms") - pl.col("recompute_ms") - pl.col("stray_ms")
    lines = facts.by_line(costs)
    device = facts.run.device if facts.device_bound else None
    if device:
        # DDP's all-reduce is launched from the backward of whichever line fills the bucket.
        sent = device.collectives.group_by(LINE).agg(comm_ms=pl.sum("total_ms"))
        lines = lines.join(sent, on=LINE, how="left", maintain_order="left")
        comm_ms = pl.col("comm_ms").fill_null(0) / facts.run.summary.divisor
        forward, backward = pl.col("device_ms"), pl.col("device_backward_ms") - comm_ms
    lines = lines.with_columns(
        forward=forward, backward=backward, excess_ms=backward - _USUAL_RATIO * forward
    )
    growing = facts.lines_named_by(slowing_down.ID)
    for row in largest(lines.filter(pl.col("ops") > 0), "excess_ms"):
        if not facts.matters(row["excess_ms"], _INDEXING_SHARE):
            return
        node, calls = _costliest_node(costs, row)
        ratio = row["backward"] / max(row["forward"], 1e-6)
        if node.startswith((*_SLICES, *_GATHERS, *_WRITES)) and calls >= _FEWEST_INDEXINGS:
            stands_out = ratio >= _INDEXING_RATIO
        else:
            is_large = facts.matters(row["excess_ms"], _OTHER_SHARE, _OTHER_LEAST_MS)
            stands_out = is_large and ratio >= _OTHER_RATIO
        if not stands_out or not node or (row["file"], row["line"]) in growing:
            continue
        work = (ON_DEVICE if device else ON_LOOP) & BACKWARD & on_line(row["file"], row["line"])
        change = Change(work, less_ms=row["excess_ms"])
        if facts.matters(saving_ms := facts.saving(change), _INDEXING_SHARE):
            where = " on the GPU" if device else ""
            yield Finding(
                f"Backward takes {duration(row['backward'])} a step{where} against "
                f"{duration(row['forward'])} forward, led by {number(calls)} × `{node}`.",
                next((fix for nodes, fix in _FIXES.items() if node.startswith(nodes)), _USUAL_FIX),
                row["file"],
                row["line"],
                facts.module_of(row["file"], row["line"]),
                saving_ms=saving_ms,
                changes=(change,),
            )


def _costliest_node(costs: pl.DataFrame, row: Row) -> tuple[str, float]:
    name = pl.col("op").str.extract(r"^autograd::engine::evaluate_function: (.*)")
    nodes = (
        costs.filter(file=row["file"], line=row["line"])
        .group_by(node=name)
        .agg(pl.sum("calls", "op_total_ms"))
        .drop_nulls("node")
        .filter(~pl.col("node").str.contains("AccumulateGrad"))
        .sort("op_total_ms", "node")
    )
    return (nodes["node"][-1], nodes["calls"][-1]) if nodes.height else ("", 0)
