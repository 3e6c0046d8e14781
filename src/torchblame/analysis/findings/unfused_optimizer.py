"""An optimizer that loops over its parameters, where a fused or foreach form exists."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import LEAST_SHARE, Facts, Finding, largest
from torchblame.analysis.findings.program import lines_with
from torchblame.analysis.findings.remedies import for_framework
from torchblame.analysis.model.wording import duration, number
from torchblame.analysis.replay.changes import ON_DEVICE, ON_LOOP, Change, in_phases

ID = "unfused-optimizer"

_FUSED = ("Adam", "AdamW", "SGD", "Adagrad")
_FOREACH = ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_FEWEST_OPS = 20
_CALL_MS = 0.01  # of an operator's time, what doesn't depend on its size
# The share that goes: of the calls, and of the passes over memory, of which SGD makes few.
_FUSED_CALLS, _FOREACH_CALLS = 0.85, 0.5
_FUSED_WORK, _FUSED_SGD_WORK = 0.7, 0.2
_GPU_SHARE = 0.05  # there the loop is not the default, and one argument ends it
# On the CPU the loop is torch's default, so it is reported only where much is at stake.
_DEFAULT_SHARE, _MANY_OPS, _LONG_MS = 0.25, 600, 50.0


def find(facts: Facts) -> Iterator[Finding]:
    costs = facts.costs.filter(phase="optimizer")
    name, supports_fused, turned_off = _optimizer(facts)
    batched = costs.filter(pl.col("op").str.contains("^aten::_(foreach|fused)_"))
    ops = float(costs["ops"].sum())
    if not facts.has_steps or batched.height or ops < _FEWEST_OPS:
        return
    if not supports_fused and name not in _FOREACH:
        return

    usual_ms, mean_ms = facts.usual_and_mean("optimizer")
    steady = usual_ms / mean_ms if mean_ms else 0
    stepping = costs.filter(~pl.col("op").is_in(["aten::zero_", "aten::fill_"]).fill_null(False))
    total_ms = float((stepping["op_ms"] + stepping["python_ms"]).sum()) * min(steady, 1)
    calls_ms = total_ms if facts.run.device else min(total_ms, ops * _CALL_MS)
    work_ms = float(stepping["device_ms"].sum()) if facts.device_bound else total_ms - calls_ms
    if not supports_fused and work_ms > calls_ms:
        return  # on large CPU tensors, foreach is slower
    passes = supports_fused * (_FUSED_SGD_WORK if name == "SGD" else _FUSED_WORK)
    host_ms = calls_ms * (_FUSED_CALLS if supports_fused else _FOREACH_CALLS)
    changes = (
        Change(ON_LOOP & in_phases("optimizer"), less_ms=host_ms + (total_ms - calls_ms) * passes),
        Change(ON_DEVICE & in_phases("optimizer"), 1 - passes),
    )
    saving_ms = facts.saving(*changes)
    if turned_off or facts.run.device:
        worth_it = facts.matters(saving_ms, _GPU_SHARE if facts.run.device else LEAST_SHARE)
    else:
        is_large = ops >= _MANY_OPS or saving_ms >= _LONG_MS
        worth_it = is_large and facts.matters(saving_ms, _DEFAULT_SHARE)
    if not worth_it:
        return

    lines = largest(facts.by_line(stepping), "ops")
    option = "fused" if supports_fused else "foreach"
    yield Finding(
        f"{name} updates its parameters one at a time: {number(ops)} operators and "
        f"{duration(total_ms)} a step.",
        _fix(facts, name, option, turned_off),
        lines[0]["file"] if lines else None,
        lines[0]["line"] if lines else None,
        saving_ms=saving_ms,
        changes=changes,
    )


def _fix(facts: Facts, name: str, option: str, turned_off: bool) -> str:
    fix = f"Pass `{option}=True` to {name}"
    if name == "AdamW" and not lines_with(facts.run, r"AdamW\("):
        fix = for_framework(
            facts, fix, transformers='Pass `optim="adamw_torch_fused"` to `TrainingArguments`'
        )
    fix = for_framework(facts, fix, lightning=f"{fix} in `configure_optimizers`")
    return fix + (", in place of `foreach=False`." if turned_off else ".")


def _optimizer(facts: Facts) -> tuple[str, bool, bool]:
    """The costliest one's class, whether it can be fused, and whether foreach was turned off."""
    names = facts.run.regions["name"].str.extract(r"^Optimizer\.step#(\w+)").drop_nulls()
    known = facts.run.metas[0].optimizers
    name = names[0] if len(names) else str(known[0]["class"]) if known else ""
    for optimizer in known:
        if optimizer["class"] == name:
            return name, bool(optimizer["supports_fused"]), optimizer["foreach"] is False
    return name, name in _FUSED, False
