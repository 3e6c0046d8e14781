"""torch.compile keeps compiling one function."""

import re
from collections import Counter
from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import Facts, Finding, largest
from torchblame.analysis.model.wording import duration

ID = "recompiles"

# A last short batch, evaluation and `no_grad` each recompile once, for different guards.
_FEWEST_ALIKE, _FEWEST = 3, 6
_LONGEST_GUARD = 120
_FIXES = {
    r"size mismatch|\.size\(\)|stride mismatch": (
        "Pad inputs to a few fixed shapes, or pass `dynamic=True` to `torch.compile`."
    ),
    r"___check_obj_id|___check_type_id": (
        "Make that object once, outside the loop, and pass the same one each time."
    ),
}
_USUAL_FIX = "Pass the value that changes as a tensor, or use it outside the compiled function."


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    again = run.compiles.filter(pl.col("reason") != "")
    functions = again.group_by("rank", "file", "line", "function", maintain_order=True)
    sums = functions.agg("reason", pl.sum("total_ms"))
    worst = sums.sort("total_ms", descending=True, maintain_order=True)
    if worst.is_empty():
        return
    for row in largest(worst.unique(["file", "line"], keep="first"), "total_ms"):
        guards = [_guard(reason) for reason in row["reason"]]
        [(commonest, alike)] = Counter(map(_kind, guards)).most_common(1)
        if alike < _FEWEST_ALIKE and len(guards) < _FEWEST:
            continue
        guard = next(guard for guard in reversed(guards) if _kind(guard) == commonest)
        yield Finding(
            f"`{row['function']}` was recompiled {len(guards)} times, for "
            f"{duration(row['total_ms'])} in all. The failed guard: `{guard}`.",
            next((fix for sign, fix in _FIXES.items() if re.search(sign, guard)), _USUAL_FIX),
            row["file"] or None,
            row["line"] or None,
            saving_ms=row["total_ms"] / max(run.summary.seen, 1),
        )


def _guard(reason: str) -> str:
    """Dynamo writes `0/2: guard  # where it came from`, and sometimes hints on further lines."""
    guard = re.sub(r"^[\s-]*\d+/\d+: ", "", reason.strip().partition("\n")[0])
    guard = re.split(r"\s+# ", guard)[0].replace("`", "'")
    return guard if len(guard) <= _LONGEST_GUARD else f"{guard[:_LONGEST_GUARD]}…"


def _kind(guard: str) -> str:
    return re.sub(r"==.*|[\d.]+", "", guard)
