"""Activation checkpointing, which trades time for memory, where memory is plentiful."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.cores import ranks_on_the_cores
from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.program import FRAME_FILE, NOWHERE, Place, line_with, under
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import amount, duration, package_of
from torchblame.analysis.replay.changes import SYNCS, Change

ID = "needless-checkpointing"

_MOST_OF_A_GPU = 0.8  # the rest is for the context, and for fragments
_MOST_OF_FREE_HOST = 0.5
_CHECKPOINTS = FRAME_FILE.str.contains(r"(^|/)torch/utils/checkpoint\.py$")
_ENABLES = r"gradient_checkpointing(_enable\(|\s*=(?!\s*False))"


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    again = facts.costs.filter(pl.col("recompute_ms") > 0)
    if again.is_empty():
        return
    # At the very most, all that those layers allocate in a step would be kept.
    kept = run.costs.filter(under(run, _CHECKPOINTS), phase="forward")["alloc_bytes"].sum()
    kept_bytes, room_bytes = facts.per_step(float(kept)), _room_bytes(run)
    if not kept_bytes or room_bytes is None or kept_bytes > room_bytes:
        return
    change = Change((pl.col("kind") == "recompute") & ~SYNCS)
    if not facts.matters(saving_ms := facts.saving(change)):
        return
    place = _checkpoint_call(run, again.sort("recompute_ms")["stack"][-1])
    fix = "Call the layers directly, without `checkpoint`, or checkpoint only some of them."
    if package_of(place[0]) == "transformers":
        place = line_with(run, _ENABLES) or place
        fix = for_framework(
            facts,
            "Don't call `gradient_checkpointing_enable()` on the model.",
            transformers="Pass `gradient_checkpointing=False` to `TrainingArguments`, and don't "
            "enable it on the model.",
        )
    yield Finding(
        f"Checkpointed layers run twice, which takes {duration(saving_ms)} a step. Keeping their "
        f"activations would take at most {amount(kept_bytes)} more, and there is room for "
        f"{amount(room_bytes)}.",
        fix,
        *place,
        saving_ms=saving_ms,
        changes=(change,),
    )


def _room_bytes(run: Run) -> float | None:
    """Beyond the peak, on the rank and the device that have least."""
    if run.memory is None:
        return None
    if sizes := run.metas[0].device_bytes:
        peaks = [
            max(device.reserved_bytes or 0, device.peak_bytes or 0)
            for device in run.memory.ranks
            if device.device != "cpu"
        ]
        return _MOST_OF_A_GPU * min(sizes.values()) - max(peaks) if peaks else None
    if run.metas[0].devices or not run.memory.hosts:
        return None
    return _MOST_OF_FREE_HOST * run.memory.hosts[0].available_bytes / ranks_on_the_cores(run)


def _checkpoint_call(run: Run, stack: int) -> Place:
    """The outermost, and outside torch."""
    stacks = run.stacks
    checkpoints = stacks.select(_CHECKPOINTS.fill_null(False)).to_series()
    place = NOWHERE
    while stack >= 0:
        parent = stacks["parent"][stack]
        if checkpoints[stack] and parent >= 0:
            in_torch = package_of(stacks["frame_file"][parent]) == "torch"
            columns = ("file", "line") if in_torch else ("frame_file", "frame_line")
            place = stacks[columns[0]][parent], stacks[columns[1]][parent]
        stack = parent
    return place
