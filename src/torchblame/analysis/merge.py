"""Merges the reduced processes of all ranks into a `Run`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from torchblame.analysis.analyses import ANALYSES, DEVICE, PAUSES
from torchblame.analysis.budget.analysis import BUDGET
from torchblame.analysis.device.limits import by_limit
from torchblame.analysis.findings import find_findings
from torchblame.analysis.findings.verdict import verdict
from torchblame.analysis.link.steps import first_stage
from torchblame.analysis.memory import MEMORY
from torchblame.analysis.model.analysis import Job, Results, Stacked
from torchblame.analysis.model.packed import Packed, RankCosts
from torchblame.analysis.model.run import FINDINGS, Run, Summary
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import PHASES, Notice, Outline, Reduced
from torchblame.analysis.ranks import RANKS
from torchblame.analysis.replay.analysis import REPLAY
from torchblame.analysis.replay.critical import with_critical_time
from torchblame.analysis.replay.what_if import what_if
from torchblame.analysis.roofline.results import find_roofline
from torchblame.analysis.stalls.results import Place, Stall
from torchblame.analysis.stalls.table import backward_line, stall_table
from torchblame.analysis.time.costs import FIGURES, total
from torchblame.analysis.time.lines import find_lines
from torchblame.analysis.time.modules import find_modules
from torchblame.analysis.time.operators import find_operators
from torchblame.analysis.time.summary import step_table, summarise
from torchblame.analysis.time.sums import (
    LINE,
    MODULE,
    PLACE,
    SUMMED,
    by_cost,
    whole_counts,
)
from torchblame.analysis.time.tree import SharedTree
from torchblame.errors import TorchblameError
from torchblame.store.schema import NONE

if TYPE_CHECKING:
    from torchblame.analysis.plan.results import Plan

_RANKS_AT_ONCE = 32  # summing their costs takes several times the memory of the sums
_MOST_ALIKE_WARNINGS = 3
_STEP_FIGURES = ("calls", "total_ns", "backward_ns", "device_ns")
_COST_KEYS = [*LINE, "loop", "stack", *MODULE, "phase", "region", "op", "shapes"]
_POORLY_LINKED = 0.8
_LONGEST_ERROR = 300


def merge(
    reduced: list[Reduced],
    read_again: Callable[[], Iterator[Outline]] | None = None,
    find_stall: Callable[[Place | None], Stall | None] = lambda backward: None,
) -> Run:
    """`find_stall` takes the line that calls backward."""
    stages = list(dict.fromkeys(stage for process in reduced for stage in process.stages))
    processes = _reported(reduced, stages)
    ranks = len({process.rank for process in processes})
    stacks, costs, rank_costs, by_step, module_calls, stacked = _join(processes, ranks)
    classes = pl.concat(p.modules for p in processes).unique(MODULE, keep="first")
    sources = {file: text for p in reversed(processes) for file, text in p.sources.items()}
    steps = step_table(processes)
    summary = summarise(processes, steps)
    results = Results(Job(processes, rank_costs, stacks, stacked), ANALYSES)
    device, comparison = results[DEVICE], results[RANKS]
    budget, stall = results[BUDGET], find_stall(backward_line(stacks))
    sources = (budget.sources if budget else {}) | sources
    warnings = [
        *_limits(processes, summary, costs),
        *(notice for process in processes for notice in process.warnings),
        *results.warnings,
    ]
    run = Run(
        recorder=processes[0].meta.recorder,
        complete=all(process.meta.complete for process in processes),
        stage=processes[0].stage,
        stages=stages,
        summary=summary,
        lines=by_limit(find_lines(costs, rank_costs, stacks, classes, sources, ranks), device),
        modules=find_modules(costs, rank_costs, stacks, module_calls, classes, ranks),
        ops=by_limit(find_operators(costs), device),
        phases=_phases(processes, costs, ranks),
        regions=_regions(processes, ranks),
        kernels=device.kernels if device else None,
        ranks=comparison.table,
        findings=pl.DataFrame(schema=FINDINGS),
        warnings=_warning_table(warnings),
        steps=steps,
        stacks=stacks,
        costs=costs,
        rank_costs=rank_costs,
        step_lines=_per_step(processes, by_step, LINE),
        step_phases=_step_phases(processes),
        outside_steps_ms=_outside_steps_ms(processes) / ranks,
        compiles=_compiles(processes),
        pauses=results[PAUSES],
        sources=sources,
        metas=[p.meta for p in processes] + [meta for p in processes for meta in p.worker_metas],
        results=results,
        device=device,
        memory=results[MEMORY],
        budget=budget,
        stall=stall,
        stalls=stall_table(stall),
        rank_comparison=comparison,
        replay=results[REPLAY],
        what_if=partial(what_if, results[REPLAY], stacks, device.kernels if device else None),
        planner=_make_plan,
        outlines=read_again or (lambda: iter(())),
    )
    run.lines, run.modules = with_critical_time(run)
    run.roofline = find_roofline(run)
    run.findings, run.saving_together_ms = find_findings(run)
    run.verdict = verdict(run)
    return run


def _make_plan(*question: Any) -> "Plan":
    from torchblame.analysis.plan.planner import make_plan  # slow to load, and seldom needed

    return make_plan(*question)


def _reported(processes: list[Reduced], stages: list[str]) -> list[Reduced]:
    """Those of one stage, less any that only started the others."""
    stepping = [p for p in processes if (p.steps["found_by"] != "run").any()]
    if stepping:
        ids = {id(process) for process in stepping}
        processes = [p for p in processes if id(p) in ids or p.meta.rank is not None]
    stage = first_stage([process.stage for process in stepping or processes])
    if stages and stage not in stages:
        raise TorchblameError(
            "no-such-stage", f"there are no {stage} steps here. Choose from: {', '.join(stages)}."
        )
    chosen = [p for p in processes if p.stage == stage and p.steps.height] or processes
    return sorted(chosen, key=lambda p: (p.rank, p.meta.start_ns + p.meta.epoch_offset_ns))


class _Joined(NamedTuple):
    """One call tree for all processes, and their tables on it."""

    stacks: pl.DataFrame
    costs: pl.DataFrame
    rank_costs: RankCosts
    by_step: pl.DataFrame
    module_calls: pl.DataFrame
    stacked: list[Stacked]


def _join(processes: list[Reduced], ranks: int) -> _Joined:
    tree, rank_costs, steps, modules, stacked = SharedTree(), RankCosts(), [], [], []
    summed: list[pl.DataFrame] = []
    starts = Counter(process.rank for process in processes)
    for _, some in groupby(processes, lambda process: process.rank // _RANKS_AT_ONCE):
        batch = []
        opened = [(process.rank, process.on_stacks.open()) for process in some]
        highest = dict(sorted(opened, key=lambda pair: pair[1].costs["peak_bytes"].sum()))
        for rank, own in opened:
            tables = own.costs, own.step_costs, own.module_calls, *own.stacked.values()
            costs, by_step, calls, *others = tree.add(own.stacks, *tables)
            stacked.append(dict(zip(own.stacked, map(Packed, others), strict=True)))
            # A restarted rank's times add up; its peak is the highest, and its growth the mean.
            costs = costs.with_columns(
                pl.col("peak_bytes") * (highest[rank] is own),
                pl.col("growth_bytes") / starts[rank],
                rank=pl.lit(rank, pl.Int64),
            )
            batch.append(costs)
            steps.append(by_step)
            modules.append(calls)
        rank_costs.add(costs := _by_place(pl.concat(batch), tree.table(), ranks))
        summed.append(costs.select(*_COST_KEYS, *SUMMED))
        if ranks > 1:
            summed = [
                pl.concat(summed).group_by(_COST_KEYS, maintain_order=True).agg(total(SUMMED))
            ]
    stacks = tree.table()
    calls = pl.concat(modules).with_columns(pl.col("calls") / ranks)
    by_step = _with_lines(pl.concat(steps), stacks)
    return _Joined(stacks, summed[0], rank_costs, by_step, calls, stacked)


def _by_place(costs: pl.DataFrame, stacks: pl.DataFrame, ranks: int) -> pl.DataFrame:
    costs = _with_lines(costs, stacks).with_columns(
        pl.col(SUMMED) / ranks,
        *(pl.coalesce(f"holder_{column}", column).alias(column) for column in MODULE),
    )
    keys = ["rank", *_COST_KEYS]
    return costs.group_by(keys).agg(total(FIGURES)).sort(keys)


def _with_lines(rows: pl.DataFrame, stacks: pl.DataFrame) -> pl.DataFrame:
    rows = rows.with_columns(gather(stacks.select(*PLACE, *MODULE), rows["stack"]))
    return rows.with_columns(pl.col("function").fill_null(pl.col("label")))


def _phase_names(rows: pl.DataFrame) -> pl.DataFrame:
    names = pl.col("phase").replace_strict(dict(enumerate(PHASES)), return_dtype=pl.String)
    return rows.with_columns(name=names)


def _phases(processes: list[Reduced], costs: pl.DataFrame, ranks: int) -> pl.DataFrame:
    wall = _phase_names(pl.concat(process.step_phases for process in processes))
    wall = wall.group_by("name").agg(total_ms=pl.col("weight").dot("total_ns") / 1e6 / ranks)
    device = costs.group_by(name="phase").agg(
        device_ms=pl.sum("device_ms") + pl.sum("device_backward_ms")
    )
    rows = pl.DataFrame({"name": PHASES})
    for table in (wall, device):
        rows = rows.join(table, on="name", how="left", maintain_order="left")
    measured = pl.lit(costs["device_ms"].count() > 0)
    return rows.fill_null(0).with_columns(device_ms=pl.when(measured).then("device_ms"))


def _regions(processes: list[Reduced], ranks: int) -> pl.DataFrame:
    regions = pl.concat(process.regions for process in processes).group_by("name")
    sums = regions.agg(calls=pl.sum("calls") / ranks, total_ms=pl.sum("total_ns") / 1e6 / ranks)
    return by_cost(whole_counts(sums), "total_ms", ["name"])


def _per_step(processes: list[Reduced], rows: pl.DataFrame, keys: Iterable[str]) -> pl.DataFrame:
    """The mean over the processes that recorded each step."""
    steps = pl.concat(process.steps.filter("recorded").select("step") for process in processes)
    sums = [column for column in _STEP_FIGURES if column in rows.columns]
    keys = ["step", *keys]
    rows = rows.group_by(keys).agg(total(sums)).join(steps.group_by("step").len(), on="step")
    means = (
        (pl.col(name) / (1e6 if name.endswith("_ns") else 1) / pl.col("len")).alias(
            name.replace("_ns", "_ms")
        )
        for name in sums
    )
    return rows.select(*keys, *means).sort(keys)


def _step_phases(processes: list[Reduced]) -> pl.DataFrame:
    rows = _phase_names(pl.concat(process.step_phases for process in processes))
    return _per_step(processes, rows, ["name"])


def _outside_steps_ms(processes: list[Reduced]) -> float:
    return sum(float(p.step_phases.filter(step=NONE)["total_ns"].sum()) for p in processes) / 1e6


def _compiles(processes: list[Reduced]) -> pl.DataFrame:
    return pl.concat(
        process.compiles.sort("time_ns").select(
            pl.lit(process.rank, pl.Int64).alias("rank"),
            *PLACE,
            "reason",
            total_ms=pl.col("dur_ns") / 1e6,
        )
        for process in processes
    )


def _limits(processes: list[Reduced], summary: Summary, costs: pl.DataFrame) -> Iterator[Notice]:
    metas = [process.meta for process in processes]
    recorded = metas[0].whole_run
    if recorded and not all(meta.complete for meta in metas):
        yield Notice(
            "incomplete",
            "the job is still running, or was killed; this covers the steps written so far.",
        )
    for error in dict.fromkeys(meta.error for meta in metas if meta.error):
        failed = [str(meta.rank) for meta in metas if meta.error == error and meta.rank is not None]
        where = f" on rank {', '.join(failed)}" if failed else ""
        yield Notice("program-failed", f"the program ended{where} with {error[:_LONGEST_ERROR]}")
    starts = Counter(rank for rank, _ in {(meta.rank or 0, meta.run_id) for meta in metas})
    if recorded and (launches := max(starts.values())) > 1:
        yield Notice(
            "several-launches",
            f"this combines {launches} starts of a job, rank by rank. To report on one start, "
            "give its processes' folders, or record each into its own --out.",
        )
    if not any(process.steps.height for process in processes) and all(m.complete for m in metas):
        yield Notice(
            "no-work",
            "the program ran no torch operator while it was watched. Check that it trains in this "
            "process, or start its launcher with `torchblame run -- COMMAND`.",
        )
    elif recorded and costs["calls"].sum() and not costs["file"].count():
        yield Notice(
            "no-stacks", "there are no stacks, so no lines or modules. Record without --no-stacks."
        )
    if not recorded:
        yield from _views_missing(summary, costs)
    if summary.backward_linked is not None and summary.backward_linked < _POORLY_LINKED:
        yield Notice(
            "backward-unlinked",
            f"{1 - summary.backward_linked:.0%} of backward's time stays on the .backward() line, "
            "because its forward ran before the recorded steps, as with a graph that is kept "
            "from step to step.",
        )


def _views_missing(summary: Summary, costs: pl.DataFrame) -> Iterator[Notice]:
    if not costs["file"].count():
        yield Notice(
            "no-stacks",
            "the trace has no Python stacks, so no lines or modules. Profile with "
            "with_stack=True, or with `torchblame run`.",
        )
    if not summary.seen:
        yield Notice(
            "no-steps",
            "the trace marks no steps, so there is no step time and figures are for all of it. "
            "Give the profiler a schedule, and call its step() in the loop.",
        )


def _warning_table(notices: list[Notice]) -> pl.DataFrame:
    """Many ranks would each say much the same."""
    rows = pl.DataFrame(notices, schema={"id": pl.String, "message": pl.String}, orient="row")
    alike = pl.int_range(pl.len()).over("id")
    return rows.unique(maintain_order=True).filter(alike < _MOST_ALIKE_WARNINGS)
