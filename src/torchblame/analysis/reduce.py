"""Reduces one main process and its workers to small tables, apart from all other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from torchblame.analysis.analyses import ANALYSES
from torchblame.analysis.budget.untraced import without_tracing
from torchblame.analysis.device.pace import with_pace
from torchblame.analysis.link.events import ints
from torchblame.analysis.link.linker import open_process
from torchblame.analysis.link.regions import sum_regions
from torchblame.analysis.link.step_sample import steps_left_out
from torchblame.analysis.model.intervals import at
from torchblame.analysis.model.packed import Packed
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import (
    Kind,
    Linked,
    Notice,
    OnStacks,
    Options,
    Outline,
    Part,
    Reduced,
)
from torchblame.analysis.time.costs import Costs, python_step_costs, step_costs
from torchblame.analysis.time.short_gaps import ShortGaps
from torchblame.analysis.time.tree import SharedTree
from torchblame.analysis.time.weighing import weighed_steps
from torchblame.analysis.time.workers import batch_weights
from torchblame.store.source import Source
from torchblame.store.tables import Process


def reduce(
    main: Source | Process, workers: Sequence[Source | Process] = (), options: Options | None = None
) -> Reduced:
    process = open_process(main, options, workers)
    process.steps = weighed_steps(process)
    sums, tree = _sum_process(process), SharedTree()
    tables = sums.costs.table(), pl.concat(sums.step_costs), _calls_by_stack(sums.module_calls)
    main_costs, by_step, module_calls, *stacked = tree.add(
        _stacks(process), *tables, *sums.stacked.values()
    )
    costs, regions, sources = [main_costs], [sum_regions(process)], _sources(process)
    warnings = sums.warnings

    outlines = [worker if isinstance(worker, Process) else worker.outline for worker in workers]
    weights, notices = batch_weights(process, outlines)
    for source, batches in zip(workers, weights, strict=True):
        if batches.any():
            worker = open_process(source, options)
            worker.steps = worker.steps.with_columns(weight=batches)
            worker_sums = _sum_process(worker)
            costs += tree.add(_stacks(worker), worker_sums.costs.table())
            regions.append(sum_regions(worker))
            sources = _sources(worker) | sources
            warnings += worker_sums.warnings

    stacks, meta = tree.table(), process.meta
    files = set(stacks["frame_file"].unique())
    steps = with_pace(process.steps, process.table("step_device"))
    in_stage = steps.filter(pl.col("stage") == process.stage)
    has_startup = meta.whole_run and steps.height
    stubs = int((process.table("steps")["found_by"] == "stub").sum())
    by_name = dict(zip(sums.stacked, stacked, strict=True))
    return Reduced(
        meta=meta,
        worker_metas=[worker.meta for worker in outlines],
        stage=process.stage,
        stages=steps["stage"].unique(maintain_order=True).to_list(),
        startup_ns=max(steps["start_ns"][0] - meta.start_ns, 0) if has_startup else None,
        steps=in_stage,
        unlisted_steps=stubs + steps_left_out(in_stage) * meta.whole_run,
        on_stacks=Packed(OnStacks(stacks, pl.concat(costs), by_step, module_calls, by_name)),
        modules=process.modules.drop_nulls("root"),
        step_phases=_with_weights(pl.concat(sums.step_phases, how="vertical_relaxed"), in_stage),
        regions=pl.concat(regions),
        compiles=process.table("compiles"),
        backward_ns=sums.backward_ns,
        linked_backward_ns=sums.linked_backward_ns,
        sources={file: text for file, text in sources.items() if file in files},
        details={name: Packed(detail) for name, detail in sums.details.items()},
        warnings=warnings + notices + _unused(options, [process.process, *outlines]),
    )


def _with_weights(rows: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    weights = steps.filter("recorded").select("step", "weight").unique("step")
    return rows.join(weights, on="step", how="left").with_columns(pl.col("weight").fill_null(1.0))


@dataclass
class _Sums:
    """Of one process. Only the costs and the warnings are kept for a worker."""

    costs: Costs
    warnings: list[Notice]
    short_gaps: ShortGaps = field(default_factory=ShortGaps)
    step_costs: list[pl.DataFrame] = field(default_factory=list)
    step_phases: list[pl.DataFrame] = field(default_factory=list)
    module_calls: list[pl.DataFrame] = field(default_factory=list)
    backward_ns: int = 0
    linked_backward_ns: int = 0
    details: dict[str, object] = field(default_factory=dict)
    stacked: dict[str, pl.DataFrame] = field(default_factory=dict)

    def add_window(self, window: Linked, parts: list[Part[Any]]) -> None:
        charges = [part.charges for part in parts if part.charges is not None]
        self.costs.add_window(window, charges)
        self.short_gaps.add_window(window)
        self.warnings += window.warnings + [notice for part in parts for notice in part.warnings]
        if window.meta.role == "worker":
            return
        self.step_costs.append(step_costs(window, charges))
        phases = [part.phases for part in parts if part.phases is not None]
        self.step_phases.append(phases[0] if phases else _step_phases(window))
        self.module_calls.append(_module_calls(window))
        kinds = [Kind.BACKWARD, Kind.RECOMPUTE]
        backward = (
            window.ops.lazy().filter("recorded", pl.col("kind").is_in(kinds)).drop_nulls("linked")
        )
        self_ns = pl.col("self_ns")
        found = backward.select(self_ns.sum(), linked=self_ns.filter("linked").sum()).collect()
        self.backward_ns += found["self_ns"][0]
        self.linked_backward_ns += found["linked"][0]


def _sum_process(process: Outline) -> _Sums:
    analyses = [a for a in ANALYSES if a.charges_workers or process.meta.role == "main"]
    sums = _Sums(Costs(process), list(process.warnings))
    details: dict[str, list[object]] = {analysis.name: [] for analysis in analyses}
    for window in process.linker.windows():
        parts = []
        for analysis in analyses:
            if analysis.reduce and (part := window.once(analysis.reduce)):
                details[analysis.name].append(part.detail)
                parts.append(part)
        sums.add_window(window.once(without_tracing), parts)
        del window, parts  # or two windows would be in memory while the next is linked
        part = None
    if process.linker.blame_moved:
        return _sum_process(process)
    if (python := sums.short_gaps.shared_out()) is not None:
        sums.costs.add_python(python)
        sums.step_costs.append(python_step_costs(process, python))
    for analysis in analyses:
        whole = analysis.gather(process, details.pop(analysis.name))
        sums.details[analysis.name] = whole.detail
        sums.warnings += whole.warnings
        if whole.stacked is not None:
            sums.stacked[analysis.name] = whole.stacked
        if whole.charges is not None:
            sums.costs.add_charges(whole.charges)
    return sums


def _unused(options: Options | None, processes: list[Process]) -> list[Notice]:
    """A misspelt `--include` would otherwise change nothing, and say nothing."""
    seen = {name for p in processes for name in p.tables["sources"]["package"].to_pylist()}
    known = ", ".join(sorted(seen - {"", "stdlib", "torchblame"})) or "none"
    return [
        Notice("include-unused", f"--include {name} matches no package on the stacks: {known}.")
        for name in (options.include if options else ())
        if name.replace("-", "_").partition(".")[0] not in seen
    ]


def _stacks(process: Outline) -> pl.DataFrame:
    modules = gather(process.modules.select("root", "path"), process.stacks["module"])
    return process.stacks.drop("module").with_columns(modules)


def _sources(process: Outline) -> dict[str, str]:
    return dict(process.table("sources").select("file", "text").iter_rows())


def _module_calls(linked: Linked) -> pl.DataFrame:
    """A recomputation is not one more call, and a compiled graph is not a module of the model."""
    calls = linked.table("module_calls")
    located = linked.locate(calls)
    blamed, own = (gather(linked.stacks[["module"]], rows["stack"]) for rows in (located, calls))
    called = (blamed["module"] >= 0) & (blamed["module"] == own["module"])
    calls = calls.with_columns(
        weight=at(linked.steps["weight"].to_numpy(), ints(located, "step"), 1.0)
    )
    calls = calls.filter(called, located["recorded"], located["kind"] == Kind.FORWARD)
    return calls.group_by("stack").agg(calls=pl.sum("weight"))


def _calls_by_stack(windows: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(windows).group_by("stack").sum()


def _step_phases(linked: Linked) -> pl.DataFrame:
    sums = linked.phases.group_by("step", "phase").agg(
        total_ns=(pl.col("end_ns") - pl.col("start_ns")).sum()
    )
    return sums.with_columns(step=at(ints(linked.steps, "step"), ints(sums, "step")))
