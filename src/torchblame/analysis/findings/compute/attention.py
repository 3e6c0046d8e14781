"""Attention written as a product, a softmax and a product, with the whole matrix in between."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import polars as pl

from torchblame.analysis.findings.compute.work import IS_PRODUCT, about_memory, inputs, shrunk
from torchblame.analysis.findings.facts import Facts, Finding, Row
from torchblame.analysis.findings.program import FRAME_FILE, under
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import duration, package_of
from torchblame.store.schema import FrameKind

ID = "unfused-attention"

_LEAST_SHARE = 0.05
_SHORTEST = 16  # queries; with fewer there is no matrix to speak of
_FUSED_WORK = 0.15  # of the passes over the matrix, since a softmax is still computed
_SOFTMAX, _FUSED = "aten::_softmax", "aten::scaled_dot_product_attention"
_PRODUCTS = ["aten::bmm", "aten::baddbmm"]
_DROPOUT = "aten::bernoulli_"  # as the CPU does it, where fused attention has none
_BY_HAND = (
    "Replace the two products and the softmax with `F.scaled_dot_product_attention(q, k, v)`; "
    "give it the mask as `attn_mask=`, or `is_causal=True`."
)


class Attention(NamedTuple):
    softmax: Row
    matrix: list[int]
    stacks: list[int]  # from the first product to the second


def find(facts: Facts) -> Iterator[Finding]:
    memory = about_memory(facts, ID)
    found = list(_by_hand(facts))
    if not found:
        yield from [memory] if memory else []
        return
    stacks = [stack for attention in found for stack in attention.stacks]
    change = shrunk(facts, pl.col("stack").is_in(stacks) & ~IS_PRODUCT, _FUSED_WORK)
    saving_ms = facts.saving(change)
    if not memory and not facts.matters(saving_ms, _LEAST_SHARE):
        return
    softmax, matrix, _ = max(found, key=lambda attention: prod(attention.matrix))
    evidence = (
        f"Attention is computed through its whole matrix, of {' × '.join(map(str, matrix))}. "
        f"Passes over it that fused attention avoids take {duration(saving_ms)} a step."
    )
    yield Finding(
        f"{evidence} {memory.evidence}" if memory else evidence,
        _fix(facts.run, softmax),
        softmax["file"],
        softmax["line"],
        softmax["path"],
        saving_ms=saving_ms,
        saving_bytes=memory.saving_bytes if memory else None,
        changes=(change,),
    )


def _by_hand(facts: Facts) -> Iterator[Attention]:
    costs = facts.costs.filter(pl.col("ops") + pl.col("calls") > 0, pl.col("stack") >= 0)
    if not (_SOFTMAX in costs["op"] and costs["op"].is_in(_PRODUCTS).any()):
        return
    calls, lines = _calls(facts.run)
    by_call = defaultdict(list)
    for row in (
        costs.filter(phase="forward")
        .select("stack", "op", "shapes", "file", "line", "path")
        .to_dicts()
    ):
        by_call[calls[row["stack"]]].append(row | {"at": lines[row["stack"]]})
    for rows in by_call.values():
        for softmax in (row for row in rows if row["op"] == _SOFTMAX):
            if span := _between_products(softmax, rows):
                inside = [row for row in rows if span[0] <= row["at"] <= span[1]]
                names = {row["op"] for row in inside}
                if _FUSED not in names and (facts.run.device or _DROPOUT not in names):
                    stacks = sorted({row["stack"] for row in inside})
                    yield Attention(softmax, inputs(softmax["shapes"])[0], stacks)


def _between_products(softmax: Row, rows: list[Row]) -> tuple[int, int] | None:
    """The lines of the product that makes its input, and of the one that takes its output."""
    matrix = next(iter(inputs(softmax["shapes"])), [])
    if len(matrix) < 3 or min(matrix[-2:]) < _SHORTEST:
        return None
    makers, takers = [], []
    for row in (row for row in rows if row["op"] in _PRODUCTS):
        factors = [sizes for sizes in inputs(row["shapes"]) if sizes][-2:]
        if [len(sizes) for sizes in factors] == [3, 3]:
            left, right = factors
            if right[2] == matrix[-1] and prod(left[:2]) * right[2] == prod(matrix):
                makers += [row["at"]] * (row["at"] <= softmax["at"])
            if left[2] == matrix[-1] and prod(left) == prod(matrix):
                takers += [row["at"]] * (row["at"] >= softmax["at"])
    return (max(makers), min(takers)) if makers and takers else None


def _calls(run: Run) -> tuple[list[int], list[int]]:
    """For each stack, the call of a function that it is in, and its line there.

    Torch's small wrappers belong to their caller, but its own attention is such a function.
    """
    in_torch = FRAME_FILE.str.contains(r"(^|/)torch/") & ~pl.col("user")
    is_wrapper = in_torch & (pl.col("frame_function") != "multi_head_attention_forward")
    is_wrapper |= pl.col("frame_kind") == FrameKind.BUILTIN
    frames = run.stacks.select("parent", "frame_line", is_wrapper.fill_null(True))
    calls: list[int] = []
    lines: list[int] = []
    for parent, line, wraps in frames.iter_rows():
        inherits = parent >= 0 and wraps
        calls.append(calls[parent] if inherits else parent)
        lines.append(lines[parent] if inherits else line or 0)
    return calls, lines


def _fix(run: Run, softmax: Row) -> str:
    here = pl.DataFrame({"stack": [softmax["stack"]]})
    if here.filter(under(run, pl.col("frame_function") == "multi_head_attention_forward")).height:
        return "Pass `need_weights=False` in the call of `nn.MultiheadAttention`."
    if package_of(softmax["file"]) == "transformers":
        return 'Load the model with `attn_implementation="sdpa"`, and without `output_attentions`.'
    return _BY_HAND
