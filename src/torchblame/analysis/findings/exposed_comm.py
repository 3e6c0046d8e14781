"""Communication that no computation hides."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.device import Device
from torchblame.analysis.device.limits import on_device
from torchblame.analysis.findings.facts import Facts, Finding, largest
from torchblame.analysis.findings.program import lines_with
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.wording import duration, number
from torchblame.analysis.replay.changes import COMM, Change, on_line

ID = "exposed-comm"

_MANY_CALLS = 50
_LEAST_SHARE_ON_HOST, _LEAST_MS_ON_HOST = 0.25, 5.0
_DATA_PARALLEL_OPS = ("Broadcast", "BroadcastBackward", "ReduceAddCoalesced")
_ASYNC = "Start it earlier with `async_op=True` and wait where the result is needed, or send less."


def find(facts: Facts) -> Iterator[Finding]:
    device = facts.run.device
    if device is not None and device.comm_ms:
        yield from _in_kernels(facts, device)
    elif not on_device(facts.run.metas[0]):
        yield from _on_host(facts)


def _in_kernels(facts: Facts, device: Device) -> Iterator[Finding]:
    share = device.step.share(device.step.exposed_comm_ms)
    change = Change(COMM)  # of which waiting for a slow rank is no part
    if not facts.matters(share * facts.step_ms) or not facts.matters(ms := facts.saving(change)):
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
        fix = _send_less(facts)
    else:
        fix = _ASYNC
    caller = f" from `{top['op']}`" if top["op"] else ""
    yield Finding(
        f"The GPU only communicates for {share:.0%} of its time, led by {number(calls)} × "
        f"`{top['name'].partition('(')[0]}` a step{caller}.",
        fix,
        top["file"],
        top["line"],
        saving_ms=ms,
        changes=(change,),
    )


def _send_less(facts: Facts) -> str:
    ways = ["give each rank a larger batch"]
    if not lines_with(facts.run, r"no_sync|accumul"):
        accumulate = for_framework(
            facts,
            "under `no_sync()`",
            lightning="with `Trainer(accumulate_grad_batches=4)`",
            transformers="with `TrainingArguments(gradient_accumulation_steps=4)`",
        )
        ways.append(f"accumulate gradients {accumulate}")
    if not lines_with(facts.run, "comm_hook"):
        ways.append("compress gradients with a DDP communication hook (`bf16_compress_hook`)")
    return f"Send less for each sample: {', or '.join(ways)}."


def _on_host(facts: Facts) -> Iterator[Finding]:
    """Blocking collectives on the CPU, as with gloo."""
    costs = facts.costs.filter(in_torch="distributed/distributed_c10d.py")
    blocked = pl.col("op_ms") + pl.col("python_ms") - pl.col("stray_ms")
    lines = largest(facts.by_line(costs).with_columns(blocked_ms=blocked), "blocked_ms")
    if not lines or facts.run.ranks["wait_ms"].count() < 2:
        return  # one rank alone can't tell sending from waiting for the others
    top = lines[0]
    change = Change(COMM & on_line(top["file"], top["line"]))
    saving_ms = facts.saving(change)
    if facts.matters(saving_ms, _LEAST_SHARE_ON_HOST, _LEAST_MS_ON_HOST):
        yield Finding(
            f"This collective blocks the loop for {duration(saving_ms)} a step, after all ranks "
            "have reached it.",
            _ASYNC,
            top["file"],
            top["line"],
            saving_ms=saving_ms,
            changes=(change,),
        )
