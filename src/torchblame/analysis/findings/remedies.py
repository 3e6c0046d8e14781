"""Advice that several rules give."""

from torchblame.analysis.findings.facts import Facts

PERSISTENT_WORKERS = (
    "The workers start anew each epoch: pass `persistent_workers=True` to the DataLoader."
)
LESS_OFTEN = "Do that work less often or in the background, or make it cheaper."


def restarts_workers(facts: Facts) -> bool:
    loaders = facts.run.metas[0].loaders
    return any(loader["num_workers"] and not loader["persistent_workers"] for loader in loaders)


def for_occasional_work(facts: Facts, file: str, line: int) -> str:
    fetches = facts.costs.filter(phase="data", file=file, line=line).height > 0
    return PERSISTENT_WORKERS if fetches and restarts_workers(facts) else LESS_OFTEN
