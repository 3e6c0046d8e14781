"""More threads than cores, so that every parallel operator waits for one that has none."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.cores import cores_of_a_rank, ranks_on_the_cores
from torchblame.analysis.findings.facts import Facts, Finding, largest, typical
from torchblame.analysis.findings.program import NOWHERE, Place, line_with, users_line
from torchblame.analysis.model.wording import counted, duration
from torchblame.analysis.patterns import PATTERNS
from torchblame.analysis.replay.changes import ON_LOOP, Change
from torchblame.analysis.time.contention import steps_on_the_machine
from torchblame.analysis.time.pauses import QUEUED

ID = "too-many-threads"

_GROSS = 2  # threads for each core
_LEAST_SHARE, _LEAST_SHARE_IF_GROSS = 0.2, 0.03


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    threads, cores, own_cores = (
        run.metas[0].torch_threads,
        run.metas[0].cpu_count,
        cores_of_a_rank(run),
    )
    if not (facts.has_steps and threads and cores and own_cores):
        return
    workers = _busy_workers(facts)
    fitting = max(own_cores - workers, 1)
    if threads <= fitting:
        return
    is_gross = threads >= _GROSS * own_cores
    evidence = _crowd(threads, workers, ranks_on_the_cores(run), cores)
    saving_ms = None
    changes: tuple[Change, ...] = ()
    if run.pauses.filter(cause=QUEUED).height:
        steps = run.once(steps_on_the_machine).filter(~pl.col("warmup"))
        queued_ms = steps.select(typical(pl.col("queued_ms"))).item()
        changes = (Change(ON_LOOP, less_ms=queued_ms),)
        saving_ms = facts.saving(*changes)
        if not facts.matters(saving_ms, _LEAST_SHARE_IF_GROSS if is_gross else _LEAST_SHARE):
            return
        evidence += f" The loop waits {duration(queued_ms)} a step for a core."
    elif not is_gross or run.device:
        return  # this system doesn't count the wait, so the harm is not known
    call = f"`torch.set_num_threads({fitting})`"
    if place := _set_at(facts):
        fix = f"Call {call} instead."
    else:
        fix = f"Set `OMP_NUM_THREADS={fitting}` in its environment, or call {call} at its start."
        costliest = largest(facts.by_line(facts.costs), pl.col("op_ms") + pl.col("backward_ms"))
        place = (costliest[0]["file"], costliest[0]["line"]) if costliest else NOWHERE
    yield Finding(evidence, fix, *place, saving_ms=saving_ms, changes=changes)


def _busy_workers(facts: Facts) -> int:
    """Of one rank. A worker that mostly waits to be asked takes no core."""
    run = facts.run
    load_ms = facts.per_step(float(run.costs.filter("loop", process="worker")["total_ms"].sum()))
    most = max((int(loader["num_workers"] or 0) for loader in run.metas[0].loaders), default=0)
    return min(round(load_ms / max(facts.recorded_ms, 1e-3)), most)


def _crowd(threads: int, workers: int, ranks: int, cores: int) -> str:
    crowd = f"torch runs {threads} threads"
    if workers:
        crowd += f" beside {counted(workers, 'busy DataLoader worker')}"
    if ranks > 1:
        return f"{crowd} in each of {ranks} ranks, which share {counted(cores, 'core')}."
    return f"{crowd}, and the process may use {counted(cores, 'core')}."


def _set_at(facts: Facts) -> Place | None:
    calls = facts.run.results[PATTERNS].setting_calls.filter(setting="threads")
    if calls.height:
        return users_line(facts.run, calls["stack"][-1])
    return line_with(facts.run, r"set_num_threads\(")
