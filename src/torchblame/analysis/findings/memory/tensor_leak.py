"""Tensor memory that grows every step."""

from collections.abc import Iterator

from torchblame.analysis.findings.facts import Facts, Finding, largest
from torchblame.analysis.findings.memory.kept import kept_by
from torchblame.analysis.model.wording import amount

ID = "memory-leak"

# A list of each step's loss grows too, and harms nobody.
_LEAST_BYTES = 32 * 2**10
_LEAST_UNCONFIRMED_BYTES = 2**20
_FIX = "Keep `.item()` or a small detached summary instead."
_FIND_AND_FIX = (
    "Find the list or running sum that holds the tensor or its graph, and keep `.item()` or a "
    "small detached summary instead."
)


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    if run.memory is None:
        return
    for leak in largest(run.memory.leaks, "growth_bytes"):
        growth = leak["growth_bytes"]
        if growth < (_LEAST_BYTES if leak["confirmed"] else _LEAST_UNCONFIRMED_BYTES):
            continue
        steps = "step" if leak["confirmed"] else "recorded step"
        yield Finding(
            f"Every {steps} keeps {amount(growth)} more of what this line allocates on "
            f"{leak['device']}: {amount(10_000 * growth)} after 10,000 steps." + kept_by(leak),
            _FIX if leak["kept_in"] else _FIND_AND_FIX,
            leak["file"],
            leak["line"],
            facts.module_of(leak["file"], leak["line"]),
            leak["rank"] if run.ranks.height > 1 else None,
            saving_bytes=growth,
        )
