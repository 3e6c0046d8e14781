"""What these rules share: the time of operators, their shapes, and changes that shrink them."""

import json
from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.memory.peak import PEAK_RULES
from torchblame.analysis.replay.changes import ON_DEVICE, ON_LOOP, PYTHON, Change

OP = pl.col("op")
IS_PRODUCT = OP.str.contains(
    "^aten::(mm|addmm|bmm|baddbmm|_addmm_activation)$|conv|_attention"
).fill_null(False)

_CALL_MS = 0.003  # of an operator on the host or of a kernel, what doesn't depend on its size


def work_ms(facts: Facts) -> pl.Expr:
    """Of `Facts.costs`: operators' time forward and backward, on the GPU if there is one."""
    if facts.run.device:
        return pl.col("device_ms") + pl.col("device_backward_ms")
    return pl.col("op_ms") + pl.col("backward_ms")


def shrunk(facts: Facts, work: pl.Expr, factor: float) -> Change:
    """The same calls, with `factor` of the work. `work` must suit `Facts.costs` too."""
    beyond_calls = (work_ms(facts) - _CALL_MS * pl.col("calls")).clip(0)
    sums = facts.costs.filter(work, OP.is_not_null())
    total_ms, sized_ms = sums.select(work_ms(facts).sum(), sized=beyond_calls.sum()).row(0)
    lane = ON_DEVICE if facts.run.device else ON_LOOP & ~PYTHON
    return Change(work & lane, 1 - (1 - factor) * sized_ms / total_ms if total_ms else 1.0)


def inputs(shapes: str | None) -> list[list[int]]:
    """Each input's sizes; empty where a trace has something else."""
    try:
        found = json.loads(shapes or "[]")
    except (ValueError, RecursionError):
        return []
    return [
        sizes if type(sizes) is list and all(type(size) is int for size in sizes) else []
        for sizes in (found if type(found) is list else [])
    ]


def token_lookups(facts: Facts) -> Iterator[tuple[int, list[int], float]]:
    """For each embedding: its stack, the shape of its ids, and its calls in a step."""
    lookups = facts.costs.filter(pl.col("calls") > 0, op="aten::embedding")
    for stack, shapes, calls in lookups.select("stack", "shapes", "calls").iter_rows():
        if len(sizes := inputs(shapes)) > 1:
            yield stack, sizes[1], calls


def about_memory(facts: Facts, id: str) -> Finding | None:
    """What the rule about memory that has the same id finds."""
    [rule] = (rule for rule in PEAK_RULES if id == rule.ID)
    return next(rule.find(facts), None)
