"""Differences between two runs, other than their code, that move the figures."""

from collections.abc import Callable, Iterator

from torchblame.analysis.device.limits import is_device_bound
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import Notice
from torchblame.analysis.time.contention import queued_share
from torchblame.store.meta import ProcessMeta

_BUSY = 0.05
_SAME_MACHINE = "Record both on one machine."
_SAME_OPTIONS = "Record both with the same options."

# The warning's id, what differs, its value (false where unknown), and what to do.
_CONDITIONS: list[tuple[str, str, Callable[[ProcessMeta], object], str]] = [
    ("hardware-differs", "CPU", lambda meta: meta.cpu, _SAME_MACHINE),
    ("hardware-differs", "number of cores", lambda meta: meta.cpu_count, _SAME_MACHINE),
    ("hardware-differs", "GPU", lambda meta: min(meta.devices.values(), default=""), _SAME_MACHINE),
    ("recorder-differs", "recorder", lambda meta: meta.recorder, _SAME_OPTIONS),
    ("recorder-differs", "kind of stacks", lambda meta: meta.lines, _SAME_OPTIONS),
    ("recorder-differs", "--shapes setting", lambda meta: str(meta.shapes), _SAME_OPTIONS),
    (
        "threads-differ",
        "number of torch threads",
        lambda meta: meta.torch_threads,
        "Set OMP_NUM_THREADS alike.",
    ),
    (
        "torch-differs",
        "torch version",
        lambda meta: meta.versions.get("torch"),
        "Pin torch, unless the upgrade is what you are measuring.",
    ),
    ("ranks-differ", "number of ranks", lambda meta: meta.world_size or 1, _SAME_OPTIONS),
]


def differences(before: Run, after: Run) -> Iterator[Notice]:
    said = set()
    for id, what, value, remedy in _CONDITIONS:
        old, new = (
            sorted({str(value(meta)) for meta in run.metas if meta.role == "main" and value(meta)})
            for run in (before, after)
        )
        if old and new and old != new and id not in said:
            said.add(id)
            values = f"{', '.join(old)} before, {', '.join(new)} after"
            yield Notice(id, f"the {what} differs ({values}), which moves the figures. {remedy}")
    if bool(before.device) != bool(after.device) and "hardware-differs" not in said:
        side = "BEFORE" if before.device else "AFTER"
        yield Notice("hardware-differs", f"only {side} has GPU activity. {_SAME_MACHINE}")
    if before.stage != after.stage:
        yield Notice(
            "stage-differs",
            f"this compares {before.stage} steps with {after.stage} steps. Choose with --stage.",
        )
    for side, run in (("BEFORE", before), ("AFTER", after)):
        error = next(filter(None, (meta.error for meta in run.metas)), None)
        if error or not run.complete:
            cause = f"ended with {error}" if error else "was cut short, or is still being written"
            yield Notice("incomplete", f"{side} {cause}; this covers the steps that it has.")


def busy_machine(before: Run, after: Run) -> Iterator[Notice]:
    shares = {"BEFORE": queued_share(before), "AFTER": queued_share(after)}
    if busy := [f"{share:.0%} of {side}" for side, share in shares.items() if share >= _BUSY]:
        yield Notice(
            "machine-busy",
            f"the loop waited for a free core during {' and '.join(busy)}. That wait is in the "
            "figures; a quiet machine gives better ones.",
        )


def machine_may_explain(before: Run, after: Run) -> bool:
    """Not where a GPU limits both, or where one may be its own rival, with more workers."""
    on_device = all(is_device_bound(run) for run in (before, after))
    return _demand(before) == _demand(after) and not on_device


def _demand(run: Run) -> tuple[object, ...]:
    meta = run.metas[0]
    workers = sum(int(loader["num_workers"] or 0) for loader in meta.loaders)
    # Another processor or interpreter has another speed for good.
    speed = meta.cpu, meta.versions.get("python")
    return meta.world_size, meta.torch_threads, meta.cpu_count, workers, speed
