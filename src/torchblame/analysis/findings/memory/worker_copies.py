"""Forked DataLoader workers copy the dataset by reading it."""

from collections.abc import Iterator

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.model.wording import amount

ID = "worker-copies"

_LEAST_BYTES = 48 * 2**20  # any worker copies some of the interpreter's own pages
_LEAST_BYTES_ON_NO_LINE = 512 * 2**20  # and a full garbage collection copies most of them


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    hosts = run.memory.hosts if run.memory else []
    copies = [(host.worker_copy, host.rank) for host in hosts if host.worker_copy]
    for copy, rank in sorted(copies, key=lambda pair: -pair[0].bytes)[:1]:
        if copy.bytes >= (_LEAST_BYTES if copy.file else _LEAST_BYTES_ON_NO_LINE):
            who = f"Each of {copy.workers} workers'" if copy.workers > 1 else "The worker's"
            yield Finding(
                f"{who} own memory grows by {amount(copy.bytes)}: reading Python objects makes a "
                "forked worker copy their pages.",
                "Hold the dataset in a few NumPy, Arrow or torch arrays, not in lists or dicts of "
                "Python objects.",
                copy.file,
                copy.line,
                rank=rank if run.ranks.height > 1 else None,
                saving_bytes=copy.bytes * copy.workers,
            )
