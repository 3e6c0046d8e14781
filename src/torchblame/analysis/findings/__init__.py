"""What to fix, where, and what it would save.

To add a finding:

1. Write a module here with an `ID` and `find(facts)`, which yields `Finding`s, the largest first.
   `facts.py` has what it may work from, and `straggler.py` is the shortest example.
2. List it in `RULES` below, or in its subpackage's tuple. Every view then shows it. If it can be
   another's symptom, say so in `symptoms.py`.
3. Add a program that has the fault to examples/findings, named after the id, and describe the rule
   in docs/findings.md. The tests and `bench.advice` run each program there, as it is and fixed.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Protocol

import polars as pl

from torchblame.analysis.findings import (
    data_starved,
    exposed_comm,
    host_sync,
    launch_bound,
    many_small_ops,
    outside_steps,
    python_hot_line,
    recompiles,
    slow_backward,
    slowing_down,
    stalled,
    step_spikes,
    straggler,
    thread_wait,
    unfused_optimizer,
)
from torchblame.analysis.findings.compute import COMPUTE_RULES
from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.memory import LEAK_RULES, MEMORY_RULES
from torchblame.analysis.findings.settings import SETTINGS_RULES
from torchblame.analysis.findings.symptoms import gives_way
from torchblame.analysis.model.run import FINDINGS, Run

__all__ = ["RULES", "find_findings"]


class Rule(Protocol):
    ID: str

    def find(self, facts: Facts) -> Iterator[Finding]: ...


# A rule sees what those before it found, so that one cause is not reported twice.
RULES: tuple[Rule, ...] = (
    stalled,
    *SETTINGS_RULES,
    straggler,
    thread_wait,
    data_starved,
    recompiles,
    *COMPUTE_RULES,
    *(rule for rule in MEMORY_RULES if all(rule.ID != other.ID for other in COMPUTE_RULES)),
    outside_steps,
    slowing_down,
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
# A share of the peak is worth less than that share of the time: the run did fit.
_WORTH_OF_PEAK = 0.5


def find_findings(run: Run) -> tuple[pl.DataFrame, float | None]:
    """A stall first and the rest by their share of the run; and `Run.saving_together_ms`."""
    facts = Facts(run)
    for rule in RULES:
        causes = (found for found in rule.find(facts) if not gives_way(rule.ID, found, facts))
        facts.found[rule.ID] = list(islice(causes, _MOST_OF_A_KIND))
    ranked = sorted(
        ((id, finding) for id, findings in facts.found.items() for finding in findings),
        key=lambda pair: (pair[0] != stalled.ID, -_worth(pair[0], pair[1], facts)),
    )
    rows = [
        {
            "id": id,
            "run_share": finding.saving_ms and facts.share_of_run(finding.saving_ms),
            "message": f"{finding.evidence} {finding.fix}",
            **finding._asdict(),
        }
        for id, finding in ranked
    ]
    return pl.DataFrame(rows, FINDINGS), _together([finding for _, finding in ranked], facts)


def _together(findings: list[Finding], facts: Facts) -> float | None:
    """Two fixes may remove the same wait, and one may gain only once another is made."""
    timed = [finding for finding in findings if finding.saving_ms]
    if len(timed) < 2:
        return None
    replayed = [finding.saving_ms or 0 for finding in timed if finding.changes]
    if len(replayed) > 1:
        replayed.append(facts.saving(*(change for found in timed for change in found.changes)))
    # The others' time is between steps or in unusual ones, which no replayed step holds.
    return max(replayed, default=0) + sum(f.saving_ms or 0 for f in timed if not f.changes)


def _worth(id: str, finding: Finding, facts: Facts) -> float:
    of_time = facts.share_of_run(finding.saving_ms or 0)
    if finding.saving_bytes is None:
        return of_time
    devices = facts.run.memory.ranks if facts.run.memory else []
    peak = max((device.peak_bytes or 0 for device in devices), default=0)
    share = finding.saving_bytes / max(peak, 1)
    if any(id == rule.ID for rule in LEAK_RULES):
        return min(1.0, _LEAK_HORIZON * share)
    return max(of_time, _WORTH_OF_PEAK * min(1.0, share))
