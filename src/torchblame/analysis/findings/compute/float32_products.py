"""Products in full float32, on a GPU whose tensor cores would do them several times as fast."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.compute.work import IS_PRODUCT
from torchblame.analysis.findings.facts import LINE, Facts, Finding, largest
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import duration
from torchblame.analysis.replay.changes import ON_DEVICE, Change

ID = "float32-products"

_FIRST_WITH_FLOAT16, _FIRST_WITH_TF32 = 7, 8  # compute capabilities
# The peaks are 8 and 16 times apart, but few products come near the higher one.
_TF32_TIME, _HALF_TIME = 1 / 3, 1 / 4
_SHORTEST_MS = 0.02  # a smaller product gains nothing
_SIXTEEN_BITS = ["float16", "bfloat16"]


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    if run.device is None or run.roofline is None or not (faster := _faster_type(run)):
        return
    # Where there is TF32, convolutions have a switch of their own, which is on by default.
    kinds = ["product"] if faster == "tf32" else ["product", "convolution"]
    products = run.roofline.work.filter(pl.col("kind").is_in(kinds)).drop_nulls("total_ms")
    large = products.filter(pl.col("total_ms") >= _SHORTEST_MS * pl.col("calls"), dtype="float32")
    total_ms = facts.per_step(float(large["total_ms"].sum()))
    # Under autocast, what is still float32 is meant to be.
    is_mixed = products["dtype"].is_in(_SIXTEEN_BITS).any()
    if not facts.matters(total_ms) or (is_mixed and faster != "tf32"):
        return
    work = ON_DEVICE & IS_PRODUCT & pl.col("stack").is_in(large["stack"].unique().to_list())
    if faster == "tf32":
        work &= ~pl.col("op").str.contains("conv|attention")  # a trace may have no stacks
    change = Change(work, _TF32_TIME if faster == "tf32" else _HALF_TIME)
    if not facts.matters(saving_ms := facts.saving(change)):
        return
    top = largest(large.group_by(LINE).agg(pl.sum("total_ms")).sort(LINE), "total_ms")[0]
    yield Finding(
        f"Products take {duration(total_ms)} a step in full float32, which leaves the "
        f"tensor cores of the {run.device.names[0]} unused.",
        _tf32(facts, is_mixed) if faster == "tf32" else _autocast(facts, faster),
        top["file"],
        top["line"],
        facts.module_of(top["file"], top["line"]),
        saving_ms=saving_ms,
        changes=(change,),
    )


def _faster_type(run: Run) -> str | None:
    """The least change that reaches the tensor cores. A trace has only the GPU's name."""
    if capability := min(run.metas[0].capabilities.values(), default=0):
        if capability >= _FIRST_WITH_TF32:
            return "tf32"
        # Some cards of that generation have none.
        is_bare = any("GTX" in name for name in run.metas[0].devices.values())
        return "float16" if capability >= _FIRST_WITH_FLOAT16 and not is_bare else None
    peak = run.roofline.peak if run.roofline else None
    if peak is None or not peak.has_tensor_cores:
        return None
    return next((kind for kind in ("tf32", "bfloat16") if kind in peak.flops_per_s), "float16")


def _tf32(facts: Facts, is_mixed: bool) -> str:
    call = 'Call `torch.set_float32_matmul_precision("high")` at the start'
    fix = for_framework(facts, call, transformers="Pass `tf32=True` to `TrainingArguments`")
    fix += ", which rounds their inputs to TF32."
    return fix if is_mixed else f"{fix} For more: {_autocast(facts, 'bfloat16', 'use')}"


def _autocast(facts: Facts, dtype: str, verb: str = "Use") -> str:
    is_brain = dtype == "bfloat16"
    scaler = "" if is_brain or facts.run.stage != "train" else ", with a `GradScaler`"
    return for_framework(
        facts,
        f'{verb} `with torch.autocast("cuda", torch.{dtype}):` around forward{scaler}.',
        lightning=f'{verb} `Trainer(precision="{"bf16" if is_brain else "16"}-mixed")`.',
        transformers=f"{verb} `TrainingArguments({'bf16' if is_brain else 'fp16'}=True)`.",
    )
