"""What to fix, where, and what it would save. Each rule is a module with `ID` and `find`."""

from collections.abc import Iterator
from itertools import islice

import polars as pl

from torchblame.analysis.findings import (
    data_starved,
    exposed_comm,
    host_sync,
    launch_bound,
    many_small_ops,
    memory_leak,
    python_hot_line,
    recompiles,
    slow_backward,
    step_spikes,
    straggler,
    unfused_optimizer,
)
from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.model.run import FINDINGS, Run

__all__ = ["RULES", "find_findings"]

# A rule sees what those before it found, so that one cause is not reported twice.
RULES = (
    straggler,
    data_starved,
    recompiles,
    memory_leak,
    python_hot_line,
    slow_backward,
    many_small_ops,
    unfused_optimizer,
    host_sync,
    exposed_comm,
    launch_bound,
    step_spikes,
)
_MOST_OF_A_KIND = 3
# A leak ranks by the share of the peak that it adds in this many steps.
_LEAK_HORIZON = 5


def find_findings(run: Run) -> pl.DataFrame:
    facts = Facts(run)
    for rule in RULES:
        found: Iterator[Finding] = rule.find(facts)
        facts.found[rule.ID] = list(islice(found, _MOST_OF_A_KIND))
    ranked = sorted(
        ((id, finding) for id, findings in facts.found.items() for finding in findings),
        key=lambda pair: -_worth(pair[1], facts),
    )
    rows = [
        {"id": id, "message": f"{finding.evidence} {finding.fix}", **finding._asdict()}
        for id, finding in ranked
    ]
    return pl.DataFrame(rows, FINDINGS)


def _worth(finding: Finding, facts: Facts) -> float:
    if finding.saving_bytes is None:
        return facts.share(finding.saving_ms or 0)
    peak = max(device.run_peak_bytes or device.peak_bytes or 0 for device in facts.run.memory.ranks)
    return min(1.0, _LEAK_HORIZON * finding.saving_bytes / max(peak, 1))
