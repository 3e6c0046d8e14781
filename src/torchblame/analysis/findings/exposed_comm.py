"""Communication that no computation hides."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.device import Device
from torchblame.analysis.device.limits import on_device
from torchblame.analysis.findings import straggler
from torchblame.analysis.findings.facts import Facts, Finding, largest
from torchblame.analysis.model.wording import duration, number

ID = "exposed-comm"

_MANY_CALLS = 50
_LEAST_SHARE_ON_HOST, _LEAST_MS_ON_HOST = 0.25, 5.0
_DATA_PARALLEL_OPS = ("Broadcast", "BroadcastBackward", "ReduceAddCoalesced")
_ASYNC = "Start it earlier with `async_op=True` and wait where the result is needed, or send less."


def find(facts: Facts) -> Iterator[Finding]:
    # The time spent waiting for a slow rank is that rank's to give back.
    waited_ms = sum(finding.saving_ms or 0 for finding in facts.found[straggler.ID])
    device = facts.run.device
    if device is not None and device.comm_ms:
        yield from _in_kernels(facts, device, waited_ms)
    elif not on_device(facts.run.metas[0]):
        yield from _on_host(facts)


def _in_kernels(facts: Facts, device: Device, waited_ms: float) -> Iterator[Finding]:
    share = device.step.share(device.step.exposed_comm_ms)
    exposed_ms = share * facts.step_ms
    if not facts.matters(exposed_ms - waited_ms):
        return
    launched = device.collectives.drop_nulls("phase")
    top = largest(launched if launched.height else device.collectives, "exposed_ms")[0]
    calls = facts.per_step(top["calls"])
    if top["op"] in _DATA_PARALLEL_OPS:
        fix = (
            "`nn.DataParallel` copies the model to every GPU in each step: use "
            "`DistributedDataParallel`, with a process for each GPU."
        )
    elif calls >= _MANY_CALLS:
        fix = "Send fewer, larger messages: raise DDP's `bucket_cap_mb`, or join the tensors first."
    elif top["phase"] == "backward":
        fix = (
            "Accumulate gradients under `no_sync()`, compress them with a DDP communication hook "
            "(`bf16_compress_hook`), or give each rank a larger batch."
        )
    else:
        fix = _ASYNC
    caller = f" from `{top['op']}`" if top["op"] else ""
    yield Finding(
        f"The GPU only communicates for {share:.0%} of its time, led by {number(calls)} × "
        f"`{top['name'].partition('(')[0]}` a step{caller}.",
        fix,
        top["file"],
        top["line"],
        saving_ms=exposed_ms - waited_ms,
    )


def _on_host(facts: Facts) -> Iterator[Finding]:
    """Blocking collectives on the CPU, as with gloo."""
    costs = facts.costs.filter(in_torch="distributed/distributed_c10d.py")
    blocked = pl.col("op_ms") + pl.col("python_ms") - pl.col("stray_ms")
    lines = largest(facts.by_line(costs).with_columns(blocked_ms=blocked), "blocked_ms")
    waits = facts.run.ranks["wait_ms"].drop_nulls()
    if not lines or len(waits) < 2:
        return  # one rank alone can't tell sending from waiting for the others
    top = lines[0]
    saving_ms = top["blocked_ms"] - facts.per_step(float(waits.sum()) / len(waits))
    if facts.matters(saving_ms, _LEAST_SHARE_ON_HOST, _LEAST_MS_ON_HOST):
        yield Finding(
            f"This collective blocks the loop for {duration(saving_ms)} a step, after all ranks "
            "have reached it.",
            _ASYNC,
            top["file"],
            top["line"],
            saving_ms=saving_ms,
        )
