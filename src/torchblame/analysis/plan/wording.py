"""A plan in sentences, for `torchblame plan` and the end of an out-of-memory report."""

from torchblame.analysis.model.wording import amount, duration, listed
from torchblame.analysis.plan.results import Peak, Plan

_FOUND_BY = {
    "loader": "the DataLoader's",
    "shapes": "the first axis of the model's input",
}


def batch_source(plan: Plan) -> str | None:
    if plan.recorded_batch is None:
        return "The recording doesn't show its batch size: say it with --recorded-batch N."
    if found := _FOUND_BY.get(plan.batch_found_by or ""):
        return f"The batch size is {found}. If it is wrong, give --recorded-batch N."
    return None


def modules(peak: Peak) -> str:
    return listed(peak.patterns, 12)


def added_time(peak: Peak) -> str:
    if peak.added_ms is None:
        return "time that this recording can't measure"
    return f"about {duration(peak.added_ms)} ({peak.added_share:.0%}) to a step"


def largest_batch(plan: Plan) -> str | None:
    if plan.memory_bytes is None or plan.max_batch is None:
        return None
    limit = amount(plan.memory_bytes)
    if not plan.max_batch:
        return f"Not even a batch of 1 fits in {limit}."
    differs = plan.spare_batch and plan.spare_batch != plan.max_batch
    spare = f", or {plan.spare_batch:,} with a tenth to spare" if differs else ""
    return f"The largest batch that fits in {limit} is {plan.max_batch:,}{spare}."


def what_to_checkpoint(plan: Plan) -> str | None:
    peak = plan.suggested
    if plan.fits or plan.memory_bytes is None or not plan.predicted.peak_bytes:
        return None
    batch = f"a batch of {plan.predicted.batch:,}"
    if peak is None:
        return f"Checkpointing no module lowers the peak at {batch}."
    return to_fit(batch, peak, plan.memory_bytes)


def to_fit(batch: str, peak: Peak, limit_bytes: int) -> str:
    size = amount(peak.peak_bytes or peak.most_bytes)
    if peak.most_bytes > limit_bytes:
        return (
            f"No checkpointing makes {batch} fit: {modules(peak)} comes closest, at {size}. "
            "Accumulate gradients over smaller batches."
        )
    return (
        f"To fit {batch}, checkpoint {modules(peak)}: the peak falls to {size}, and it adds "
        f"{added_time(peak)}."
    )
