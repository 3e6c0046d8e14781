"""Which findings are only another's symptoms, and give way to it."""

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.patterns import PATTERNS

_Symptoms = dict[str, tuple[str, ...]]  # by their cause

# While it lasts, a line's times say little about that line.
_DISTORTED_BY: _Symptoms = {
    "anomaly-mode": ("python-hot-line", "slow-backward", "many-small-ops"),
    "too-many-threads": ("slow-backward", "fusable-chain", "unfused-attention", "step-spikes"),
}
# The symptom is the same time, seen from the line that it falls on.
_OVERLAPPING: _Symptoms = {
    "anomaly-mode": ("host-sync", "launch-bound"),
    "too-many-threads": ("python-hot-line", "many-small-ops", "unfused-optimizer"),
    "straggler": ("slow-backward",),
    "blocking-copies": ("host-sync", "launch-bound"),
    "sync-every-batch": ("exposed-comm", "slow-backward"),
    "no-kv-cache": ("unfused-attention", "fusable-chain", "float32-products"),
    "unfused-attention": ("fusable-chain", "slow-backward"),
}
_LEAST_LEFT = 0.5  # of a symptom's saving once its cause is gone, for it to be a fault of its own
_AT_AN_EPOCHS_START = ("step-spikes", "outside-steps")


def gives_way(id: str, finding: Finding, facts: Facts) -> bool:
    """To what the rules before it have found."""

    def causes(table: _Symptoms) -> list[Finding]:
        return [f for cause, ids in table.items() if id in ids for f in facts.found.get(cause, [])]

    if finding.saving_bytes:
        return False
    if causes(_DISTORTED_BY):
        return True
    if id == "slowing-down":
        return bool(facts.found.get("no-kv-cache"))
    if id in _AT_AN_EPOCHS_START and facts.found.get("worker-restarts"):
        waits = facts.run.results[PATTERNS].restarts.select("file", "line").unique()
        return finding.file is None or (finding.file, finding.line) in waits.rows()
    cures = [change for cause in causes(_OVERLAPPING) for change in cause.changes]
    if not cures or not finding.changes:
        return False
    left_ms = facts.saving(*cures, *finding.changes) - facts.saving(*cures)
    return left_ms < _LEAST_LEFT * (finding.saving_ms or 0)
