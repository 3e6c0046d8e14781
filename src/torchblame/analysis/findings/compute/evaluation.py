"""Evaluation or inference with gradients on: it builds graphs that no backward uses."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.compute.work import about_memory
from torchblame.analysis.findings.facts import Facts, Finding, largest
from torchblame.analysis.findings.program import model_call
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.wording import number
from torchblame.analysis.patterns import PATTERNS
from torchblame.analysis.replay.changes import ON_LOOP, Change

ID = "evaluation-graph"

_NODE_MS = 0.002  # to build one and to free it, apart from the memory that it holds
_FEWEST_NODES = 4
_LEAST_SHARE = 0.1  # of the run that such steps take, since the cure is sure and free
_WELL_LINKED = 0.8


def find(facts: Facts) -> Iterator[Finding]:
    memory, time = about_memory(facts, ID), _in_time(facts)
    if memory and time and (memory.file, memory.line) == (time.file, time.line):
        yield time._replace(evidence=memory.evidence, saving_bytes=memory.saving_bytes)
    else:
        yield from filter(None, (memory, time))


def _in_time(facts: Facts) -> Finding | None:
    run = facts.run
    graphs = run.results[PATTERNS].idle_graphs
    # A backward whose forward is unknown may be of these graphs.
    is_linked = run.summary.backward_linked is None or run.summary.backward_linked >= _WELL_LINKED
    if graphs.is_empty() or not (facts.has_steps and is_linked and facts.steady_steps):
        return None
    stages = graphs.group_by("stage", maintain_order=True).agg(
        pl.sum("nodes"), pl.first("steps"), pl.col("stack").sort_by("nodes").last()
    )
    top = largest(stages, pl.col("nodes") * pl.col("steps"))[0]
    if top["nodes"] < _FEWEST_NODES or _share_of(facts, top["stage"]) < _LEAST_SHARE:
        return None
    each_ms = top["nodes"] * _NODE_MS
    changes: tuple[Change, ...] = ()
    saving_ms = each_ms * top["steps"] / facts.steady_steps
    if top["stage"] == run.stage:
        changes = (
            Change(ON_LOOP & pl.col("stack").is_in(graphs["stack"].to_list()), less_ms=each_ms),
        )
        saving_ms = facts.saving(*changes)
    fix = for_framework(
        facts,
        "Run it under `with torch.inference_mode():`; `model.eval()` is not enough.",
        lightning="Pass `inference_mode=True` to Lightning's `Trainer`, and don't turn gradients "
        "on again in this step.",
    )
    return Finding(
        f"This call builds autograd graphs that no backward uses: {number(top['nodes'])} nodes in "
        f"each {top['stage']} step, which keep every layer's activations alive.",
        fix,
        *model_call(run, top["stack"]),
        saving_ms=saving_ms,
        changes=changes,
    )


def _share_of(facts: Facts, stage: str) -> float:
    budget = facts.run.budget
    if stage == facts.run.stage or budget is None:
        return float(stage == facts.run.stage)
    return float(budget.parts.filter(name=stage)["total_ms"].sum()) / max(facts.steady_ms, 1e-3)
