"""What a step that ran out of memory needed, judged from an earlier one."""

import re

import numpy as np

from torchblame.analysis.memory.results import OutOfMemory
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import amount
from torchblame.analysis.plan import wording
from torchblame.analysis.plan.model import MemoryModel
from torchblame.analysis.plan.pairing import sizes_in_part
from torchblame.analysis.plan.planner import answer, process_of
from torchblame.analysis.plan.sizes import parse_size
from torchblame.analysis.plan.step import blocks_between, read_step

_FREE = re.compile(r"of which ([1-9][\d.]* \w+) is free")
_NOTABLY_LARGER = 1.05
_PERCENT = 100
_MOST_STEPS_READ = 20


def _room(run: Run, failure: OutOfMemory) -> int:
    """The most that tensors are known to get, whatever else shares the device."""
    assert run.memory
    key = failure.at.rank, failure.device
    reached = max(m.peak_bytes or 0 for m in run.memory.ranks if (m.rank, m.device) == key)
    if failure.live and (free := _FREE.search(failure.message)):
        more = parse_size(free[1])
        if more < (failure.requested_bytes or 0):  # otherwise a limit on the process stopped it
            return max(reached, failure.live.bytes + more)
    return reached


def from_earlier_step(run: Run, failure: OutOfMemory) -> str | None:
    process = process_of(run, failure.at.rank)
    failed = process.table("steps").filter(found_by="error", observed=1).tail(1)
    # The ledger is read from its start, which must not take as long as a whole report.
    failed = failed.head(int(process.steps["observed"].sum() <= _MOST_STEPS_READ))
    step = read_step(process, failure.device, max(failed["end_ns"], default=0))
    model = MemoryModel(step, run.sources, None)
    room = _room(run, failure)
    if not model.has_shapes:
        return _by_sizes_alone(model, room)
    if not model.batch:
        return None
    factor = 1.0
    for start_ns, end_ns in failed.select("start_ns", "end_ns").iter_rows():
        blocks = blocks_between(step.linked, step.ledger, start_ns, end_ns)
        sizes = sizes_in_part(step, blocks, start_ns)
        grows = ~np.isnan(sizes) & (model.scaling.powers[:, 1] > 0)
        grows &= (step.blocks["born_ns"] >= step.start_ns).to_numpy()
        grows &= 2 * model.scaling.bytes >= model.scaling.bytes[grows].max(initial=0)
        if grows.any():
            factor = float(np.median(sizes[grows] / model.scaling.varying[grows]))
    is_larger = factor > _NOTABLY_LARGER
    batch = round(model.batch * factor) if is_larger else model.batch
    plan = answer(model, run, batch, set(), room, [model.batch])
    if plan.max_batch is None or not plan.predicted.peak_bytes:
        return None
    need = amount(plan.predicted.peak_bytes)
    if is_larger:
        cause = (
            f"Step {step.number} had a batch of {model.batch:,}. The step that failed was "
            f"{factor:.1f} times as large, like a batch of {batch:,}, which needs {need}."
        )
    elif plan.fits:
        cause = (
            f"A step like step {step.number}, with a batch of {batch:,}, needs {need}, so the "
            "one that failed had larger inputs or held something more."
        )
    else:
        cause = f"A batch of {batch:,} needs {need}."
    sentences = cause, wording.largest_batch(plan), wording.what_to_checkpoint(plan)
    return " ".join(filter(None, sentences))


def _by_sizes_alone(model: MemoryModel, room: int) -> str | None:
    """The second step is often the one to fail: the first had no optimizer state beside it."""
    known, model.batch = model.batch, model.batch or _PERCENT
    model.scaling = model.scaling.without_doubt()
    need = model.peak(model.batch).most_bytes
    if need <= room:
        return None
    most = model.largest_batch(room)
    batch = f"a batch of {most:,}, in place of {known:,}," if known else f"{most}% of the batch"
    sentences = [
        f"Going by the first step's sizes alone, a step needs about {amount(need)}, and "
        f"{batch if most else 'no batch'} fits in {amount(room)}."
    ]
    if modules := model.cheapest_to_fit(model.batch, room, set()):
        sentences.append(wording.to_fit("this batch", model.peak(model.batch, modules), room))
    return " ".join(sentences)
