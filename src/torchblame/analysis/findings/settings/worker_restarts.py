"""DataLoader workers that start anew for each epoch."""

import ast
from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import Facts, Finding, Row, largest
from torchblame.analysis.findings.program import Place
from torchblame.analysis.findings.remedies import for_framework, loader_setting
from torchblame.analysis.model.wording import counted, duration
from torchblame.analysis.patterns import PATTERNS

ID = "worker-restarts"

_LEAST_SHARE = 0.04  # of the time after warm-up; less than its symptom, `step-spikes`, needs
_LEAST_MS = 250.0  # in all


def find(facts: Facts) -> Iterator[Finding]:
    loaders = (
        facts.run.results[PATTERNS]
        .restarts.group_by("dataset", maintain_order=True)
        .agg(
            pl.last("file", "line", "init_file", "init_line", "workers", "persistent"),
            pl.median("wait_ns", "setup_ns", "new_loader"),
            restarts=pl.len(),
        )
        .with_columns(total_ms=pl.col("wait_ns") * pl.col("restarts") / 1e6)
    )
    for row in largest(loaders, "total_ms"):
        saving_ms = row["total_ms"] / facts.steady_steps if facts.steady_steps else 0
        if row["total_ms"] < _LEAST_MS or facts.share_of_run(saving_ms) < _LEAST_SHARE:
            return
        evidence = (
            f"A DataLoader starts its {counted(row['workers'], 'worker')} anew for each epoch, and "
            f"the loop waits {duration(row['wait_ns'] / 1e6)} for that: "
            f"{counted(row['restarts'], 'time')} in this run."
        )
        place = row["file"], row["line"]
        if row["init_file"] in facts.run.sources and row["setup_ns"] >= row["wait_ns"] / 2:
            evidence += " Most of that is `worker_init_fn`."
            place = _body_of(facts, row["init_file"], row["init_line"])
        yield Finding(evidence, _fix(facts, row), *place, saving_ms=saving_ms)


def _fix(facts: Facts, row: Row) -> str:
    persist = f"ass {loader_setting(facts, 'persistent_workers=True')}."
    if row["new_loader"] < 1:
        return f"P{persist}"
    once = for_framework(
        facts,
        "Make the DataLoader once, before the loop",
        lightning="Pass `reload_dataloaders_every_n_epochs=0` to Lightning's `Trainer`",
    )
    return (
        f"{once}: workers can't outlive their loader."
        if row["persistent"]
        else f"{once}, and p{persist}"
    )


def _body_of(facts: Facts, file: str, line: int) -> Place:
    """A function of one statement is known by that statement, and any other by its start."""
    function = facts.loops.function_at(file, line)
    if function and len(body := function.body[bool(ast.get_docstring(function)) :]) == 1:
        return file, body[0].lineno
    return file, line
