"""Answers `torchblame plan` for one recording, or several at different batch sizes."""

from collections.abc import Sequence

from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import Notice, Outline
from torchblame.analysis.model.wording import amount
from torchblame.analysis.plan.model import LARGEST_BATCH, MemoryModel
from torchblame.analysis.plan.pairing import settled, sizes_in
from torchblame.analysis.plan.results import Peak, Plan
from torchblame.analysis.plan.sizes import parse_size
from torchblame.analysis.plan.step import read_step
from torchblame.errors import TorchblameError

_ALIKE = 0.95  # a GPU's allocator may round the same weights differently
_SPARE = 0.1
_NOTABLY_HIGHER = 1.05
_LEAST_PAIRED = 0.5  # of a step's blocks, for two recordings to be of one program


def make_plan(
    runs: Sequence[Run],
    batch: int | None = None,
    checkpoint: str | Sequence[str] = (),
    memory: int | str | None = None,
    recorded_batch: int | Sequence[int] = (),
) -> Plan:
    """`memory` is in bytes, or has a unit. `recorded_batch` has one size for each run, or none."""
    patterns = [checkpoint] if isinstance(checkpoint, str) else checkpoint
    recorded_batches = [recorded_batch] if isinstance(recorded_batch, int) else recorded_batch
    memory_bytes = None
    if memory is not None:
        memory_bytes = parse_size(memory if isinstance(memory, str) else f"{memory:.0f}B")
    for size in (batch, *recorded_batches):
        if size is not None and not 1 <= size <= LARGEST_BATCH:
            raise TorchblameError(
                "bad-option", f"a batch size is from 1 to {LARGEST_BATCH:,}, and not {size}."
            )
    if len(recorded_batches) not in (0, len(runs)):
        raise TorchblameError(
            "bad-option",
            f"--recorded-batch has {len(recorded_batches)} sizes for {len(runs)} recording(s). "
            "Give one for each, in their order.",
        )
    sizes: Sequence[int | None] = recorded_batches or [None] * len(runs)
    models = [_model(run, size) for run, size in zip(runs, sizes, strict=True)]
    if (batch or memory_bytes or len(runs) > 1) and not all(model.batch for model in models):
        raise TorchblameError(
            "plan-no-batch",
            "the recording doesn't show its batch size, since it has neither shapes nor a "
            "DataLoader. Say it with --recorded-batch N, or record again with --shapes.",
        )
    model, run = max(zip(models, runs, strict=True), key=lambda pair: pair[0].batch or 0)
    for other in sorted(models, key=lambda other: other.batch or 0):
        if other is not model:
            _settle(model, other)
    given = {module for pattern in patterns for module in model.modules.matching(pattern)}
    known = sorted(other.batch for other in models if other.batch)
    return answer(model, run, batch, given, memory_bytes, known)


def answer(
    model: MemoryModel,
    run: Run,
    batch: int | None,
    checkpointed: set[int],
    memory_bytes: int | None,
    recorded_batches: list[int],
) -> Plan:
    recorded, warnings = model.peak(model.batch), []
    predicted = model.peak(batch or model.batch, checkpointed)
    fits = max_batch = spare_batch = suggested = None
    doubtful = predicted
    if memory_bytes is not None:
        max_batch = model.largest_batch(memory_bytes, checkpointed)
        spare_batch = model.largest_batch(int(memory_bytes * (1 - _SPARE)), checkpointed)
        at_most = model.peak(max(max_batch, 1), checkpointed)
        if batch is None and max_batch:
            predicted = doubtful = at_most
        if max_batch == LARGEST_BATCH:
            predicted, max_batch, spare_batch = model.peak(model.batch, checkpointed), None, None
            doubtful = predicted
            message = "nothing in the step was seen to grow with the batch. "
            warnings.append(Notice("plan-unsure", message + _second_recording(model)))
        elif at_most.peak_bytes is None and at_most.least_bytes <= memory_bytes:
            doubtful, max_batch, spare_batch = at_most, None, None
        if not predicted.least_bytes <= memory_bytes < predicted.most_bytes:
            fits = predicted.most_bytes <= memory_bytes
        if not fits and predicted.peak_bytes:
            more = model.cheapest_to_fit(predicted.batch, memory_bytes, checkpointed)
            suggested = model.peak(predicted.batch, checkpointed | more) if more else None
    if doubtful.peak_bytes is None:
        warnings.append(_unsure(model, doubtful))
    step = model.step
    return Plan(
        device=step.device,
        rank=step.ledger.rank,
        stage=step.linked.stage,
        step=step.number,
        recorded_batch=model.batch,
        batch_found_by=model.batch_found_by,
        recorded_batches=recorded_batches,
        recorded=recorded,
        predicted=predicted,
        memory_bytes=memory_bytes,
        fits=fits,
        max_batch=max_batch,
        spare_batch=spare_batch,
        suggested=suggested,
        warnings=warnings + _left_out(model, run, recorded),
    )


def process_of(run: Run, rank: int) -> Outline:
    for process in run.outlines():
        if process.meta.role == "main" and (process.meta.rank or 0) == rank:
            return process
    raise TorchblameError("plan-no-step", "the recording can't be read again. Load it by its path.")


def _model(run: Run, batch: int | None) -> MemoryModel:
    """Of the fullest GPU, or else the CPU."""
    devices = [one for one in (run.memory.ranks if run.memory else []) if one.peak_bytes]
    if not devices:
        raise TorchblameError(
            "plan-no-memory",
            "this recording has no allocations. Record with `torchblame run`, without --no-memory.",
        )
    fullest = max(devices, key=lambda one: (one.device != "cpu", one.peak_bytes or 0))
    return MemoryModel(read_step(process_of(run, fullest.rank), fullest.device), run.sources, batch)


def _settle(model: MemoryModel, other: MemoryModel) -> None:
    assert model.batch and other.batch
    if model.batch == other.batch:
        raise TorchblameError(
            "plan-same-batch",
            f"two recordings have a batch of {model.batch}, so the second settles nothing. Record "
            "one at another size, or correct them: --recorded-batch N,M.",
        )
    sizes = sizes_in(model.step, other.step)
    steps = model.step, other.step
    weights = [int(step.blocks.filter(part="parameters")["bytes"].sum()) for step in steps]
    is_alike = (sizes > 0).mean() >= _LEAST_PAIRED and min(weights) >= _ALIKE * max(weights)
    if not is_alike or model.step.device != other.step.device:
        raise TorchblameError(
            "plan-other-program",
            "the recordings are not of one model on one device. Record the same program twice, "
            "and change only its batch size.",
        )
    factor, on_cpu = other.batch / model.batch, model.step.device == "cpu"
    model.scaling = settled(model.scaling, sizes, factor, on_cpu)


def _second_recording(model: MemoryModel) -> str:
    return (
        f"Make a second recording at another batch size than {model.batch}, and give both: "
        "`torchblame plan FIRST SECOND`."
    )


def _unsure(model: MemoryModel, peak: Peak) -> Notice:
    return Notice(
        "plan-unsure",
        f"the recording can't tell what grows with the batch: at {peak.batch:,}, the peak is "
        f"anywhere from {amount(peak.least_bytes)} to {amount(peak.most_bytes)}. "
        + _second_recording(model),
    )


def _left_out(model: MemoryModel, run: Run, recorded: Peak) -> list[Notice]:
    step, notices = model.step, []
    for memory in run.memory.ranks if run.memory else []:
        highest, at = memory.peak_bytes or 0, memory.peak_at
        same = (memory.rank, memory.device) == (step.ledger.rank, step.device)
        if same and at and highest > _NOTABLY_HIGHER * recorded.most_bytes:
            where = "outside the steps" if at.step is None else f"in {at.stage} step {at.step}"
            message = (
                f"the run reached {amount(highest)} {where}, and the replayed step only "
                f"{amount(recorded.most_bytes)}. The plan is for steps like that one: leave room."
            )
            notices.append(Notice("plan-higher-elsewhere", message))
    return notices[:1]
