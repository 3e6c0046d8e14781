"""The loop waits for batches."""

import math
from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings import thread_wait
from torchblame.analysis.findings.cores import cores_of_a_rank
from torchblame.analysis.findings.facts import LINE, Facts, Finding, largest, typical
from torchblame.analysis.findings.remedies import loader_setting, restarts_workers
from torchblame.analysis.findings.settings import worker_restarts
from torchblame.analysis.model.wording import counted, duration
from torchblame.analysis.replay.changes import IN_WORKERS, ON_LOOP, Change, in_phases
from torchblame.analysis.waits.threads import longest_thread_wait

ID = "data-starved"

# Even indexing and stacking tensors in memory is a good part of a small model's step.
_LEAST_SHARE, _LEAST_MS = 0.2, 3.0
_LEAST_PLAIN_SHARE, _LEAST_PLAIN_MS = 0.5, 5.0
_PLAIN_SAMPLE_MS = 0.04
_MOST_WORKERS = 16


def find(facts: Facts) -> Iterator[Finding]:
    usual_ms, mean_ms = facts.usual_and_mean("data")
    if not facts.has_steps or not mean_ms:
        return
    run = facts.run
    if facts.found[thread_wait.ID] and (wait := longest_thread_wait(run)) and wait.in_data_phase:
        return  # a prefetching thread, which that finding names
    in_workers = run.costs.filter(process="worker")
    loading = in_workers if in_workers.height else run.costs.filter("loop", phase="data")
    load_ms = facts.per_step(float(loading["total_ms"].sum()))
    workers = _workers(facts)
    wait_ms = _bursts(facts, load_ms, workers) if workers else _every_step(facts, usual_ms, mean_ms)
    if not facts.matters(wait_ms, _LEAST_SHARE, _LEAST_MS):
        return
    changes = (Change((ON_LOOP | IN_WORKERS) & in_phases("data")),)
    saving_ms = facts.saving(*changes, in_bursts=bool(workers))
    if not facts.matters(saving_ms, _LEAST_SHARE, _LEAST_MS):
        return

    is_plain = not workers and _only_assembles(facts, wait_ms)
    if is_plain and not facts.matters(saving_ms, _LEAST_PLAIN_SHARE, _LEAST_PLAIN_MS):
        return

    busy_ms = max(facts.recorded_ms - usual_ms, 0) * facts.unrecorded_share
    evidence = f"The loop waits {duration(wait_ms)} a step for its batch"
    if workers and in_workers.height and load_ms / workers < busy_ms + wait_ms / 4:
        if facts.found[worker_restarts.ID]:
            return
        # No line of the workers' is at fault, so this is the line that waits.
        file, line, _ = _costliest(run.costs.filter("loop", process="main", phase="data"))
        fix = _keep_workers_fed(facts)
        yield Finding(f"{evidence}.", fix, file, line, saving_ms=saving_ms, changes=changes)
        return
    file, line, line_ms = _costliest(loading)
    if file:
        evidence += f", and this line is {facts.per_step(line_ms) / load_ms:.0%} of the work"
        evidence += " in the workers" if in_workers.height else ""
    if is_plain:
        fix = "Fetch a batch at once: give the dataset a `__getitems__`, or slice the tensors."
    else:
        work_ms = load_ms if in_workers.height else wait_ms * max(workers or 0, 1)
        fix = _more_workers(facts, workers, work_ms / max(busy_ms, 1e-3))
    yield Finding(f"{evidence}.", fix, file, line, saving_ms=saving_ms, changes=changes)


def _costliest(costs: pl.DataFrame) -> tuple[str | None, int | None, float]:
    lines = costs.drop_nulls("file").group_by(LINE).agg(pl.sum("total_ms")).sort(LINE)
    for row in largest(lines, "total_ms")[:1]:
        return row["file"], row["line"], row["total_ms"]
    return None, None, 0.0


def _workers(facts: Facts) -> int | None:
    """Of the loader that feeds the loop; None where a trace doesn't say."""
    loaders = facts.run.metas[0].loaders
    in_loop = facts.costs.filter(pl.col("in_torch").str.contains("data/_utils/(fetch|collate)"))
    if in_loop.height or not loaders:
        return 0 if in_loop.height else None
    return max(int(loader["num_workers"] or 0) for loader in loaders)


def _every_step(facts: Facts, usual_ms: float, mean_ms: float) -> float:
    """The usual wait, less the recorder's part in it."""
    own = facts.costs.filter(phase="data").select((pl.col("op_ms") + pl.col("python_ms")).sum())
    return usual_ms * min(float(own.item()) / mean_ms, 1.0)


def _bursts(facts: Facts, load_ms: float, workers: int) -> float:
    """Workers deliver together, so one step in several waits. A few recorded ones may miss it."""
    steps = facts.steady.filter("recorded").group_by("step").agg(pl.mean("total_ms")).sort("step")
    waits = facts.phase_steps("data")["ms"]
    busy_ms = float(steps.select(typical(pl.col("total_ms") - waits)).item())
    seen_ms = float(waits.clip(upper_bound=min(waits.top_k(2))).sum()) / len(waits)
    mean_ms = float(facts.steady["total_ms"].sum()) / facts.steady.height
    return max(0.0, min(mean_ms - busy_ms, max(seen_ms, load_ms / workers - busy_ms)))


def _only_assembles(facts: Facts, wait_ms: float) -> bool:
    """Whether batches are only put together from tensors, one tiny operator a sample."""
    sizes = [int(loader.get("batch_size") or 1) for loader in facts.run.metas[0].loaders]
    data = facts.costs.filter(phase="data")
    # A quick batch with few operators in it has some other cost, such as a slow `collate_fn`.
    if wait_ms <= _PLAIN_SAMPLE_MS * min(max(sizes, default=1), float(data["ops"].sum())):
        return True
    is_indexing = pl.col("op").is_in(["aten::select", "aten::as_strided"])
    plain = data.filter(pl.col("in_torch").is_not_null() | is_indexing)
    times = pl.sum_horizontal("op_ms", "python_ms").sum()
    return bool(plain.select(times).item() >= 0.75 * data.select(times).item())


def _keep_workers_fed(facts: Facts) -> str:
    if restarts_workers(facts):
        setting = loader_setting(facts, "persistent_workers=True")
        return (
            f"The workers are fast enough once they run: pass {setting}, so that they don't "
            "restart every epoch, and raise `prefetch_factor`."
        )
    return (
        "The workers are fast enough, so the time goes in handing batches over: send fewer and "
        "smaller tensors, and raise `prefetch_factor`."
    )


def _more_workers(facts: Facts, workers: int | None, batches_behind: float) -> str:
    needed = max(math.ceil(round(batches_behind, 1)), (workers or 0) + 1, 2)
    cores = cores_of_a_rank(facts.run)
    cheaper = "make the line cheaper, or compute it once and cache it."
    if facts.run.whole_run and not facts.run.metas[0].loaders:
        return f"Prepare batches ahead, in a thread or a DataLoader's workers, or {cheaper}"
    if workers is None:
        return f"Raise `num_workers` on the DataLoader, or {cheaper}"
    if needed <= (cores or _MOST_WORKERS):
        setting = loader_setting(facts, f"num_workers={needed}")
        return f"Pass {setting} (it has {workers}), or {cheaper}"
    too_many = f"It would take {needed:,} workers to keep up"
    if cores is None:
        return f"{too_many}, so {cheaper}"
    too_many += f", and this process has {counted(cores, 'core')}"
    if workers >= cores:
        return f"{too_many}, so {cheaper}"
    return f"{too_many}. Pass {loader_setting(facts, f'num_workers={cores}')}, and {cheaper}"
