"""Reduces one main process and its workers to small tables, apart from all other ranks."""

from collections.abc import Sequence

import polars as pl

from torchblame.analysis.device import reduce_device
from torchblame.analysis.link.events import ints
from torchblame.analysis.link.linker import link
from torchblame.analysis.link.regions import sum_regions
from torchblame.analysis.memory import reduce_memory
from torchblame.analysis.model.intervals import at
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Kind, Linked, Notice, Options, Part, Reduced
from torchblame.analysis.ranks import reduce_rank
from torchblame.analysis.time.costs import find_costs, step_costs
from torchblame.analysis.time.pauses import find_pauses
from torchblame.analysis.time.tree import SharedTree
from torchblame.analysis.time.workers import batch_weights
from torchblame.store.tables import Process


def reduce(
    main: Process, workers: Sequence[Process] = (), options: Options | None = None
) -> Reduced:
    linked = link(main, options)
    device, memory = reduce_device(linked), reduce_memory(linked)
    parts = {name: part for name, part in {"device": device, "memory": memory}.items() if part}
    details = {name: part.detail for name, part in parts.items()}
    details["rank"] = reduce_rank(linked, details.get("device"))
    details["pauses"] = find_pauses(linked)
    warnings = [*linked.warnings, *(note for part in parts.values() for note in part.warnings)]

    tree, charges = SharedTree(), _charges(device, memory)
    tables = find_costs(linked, charges), step_costs(linked, charges), _module_calls(linked)
    main_costs, by_step, module_calls = tree.add(_stacks(linked), *tables)
    costs, regions, sources = [main_costs], [sum_regions(linked)], _sources(linked)

    weights, notices = batch_weights(linked, list(workers))
    for process, batches in zip(workers, weights, strict=True):
        if batches.any():
            worker = link(process, options)
            worker_costs = find_costs(worker, _charges(reduce_memory(worker)), batches)
            costs += tree.add(_stacks(worker), worker_costs)
            regions.append(sum_regions(worker, batches))
            sources = _sources(worker) | sources
            warnings += worker.warnings

    stacks = tree.table()
    files = set(stacks["frame_file"].unique())
    backward = linked.ops.lazy().filter(
        "recorded", pl.col("kind").is_in([Kind.BACKWARD, Kind.RECOMPUTE])
    )
    self_ns = pl.col("self_ns")
    backward_ns, linked_ns = (
        backward.select(self_ns.sum(), linked=self_ns.filter(pl.col("origin") >= 0).sum())
        .collect()
        .row(0)
    )
    has_startup = main.meta.whole_run and linked.steps.height
    return Reduced(
        meta=main.meta,
        worker_metas=[worker.meta for worker in workers],
        stage=linked.stage,
        stages=linked.steps["stage"].unique(maintain_order=True).to_list(),
        startup_ns=max(linked.steps["start_ns"][0] - main.meta.start_ns, 0)
        if has_startup
        else None,
        steps=linked.steps.filter(pl.col("stage") == linked.stage),
        stacks=stacks,
        modules=linked.modules.drop_nulls("root"),
        costs=pl.concat(costs),
        step_costs=by_step,
        step_phases=_step_phases(linked),
        module_calls=module_calls,
        regions=pl.concat(regions),
        compiles=linked.table("compiles"),
        backward_ns=backward_ns,
        linked_backward_ns=linked_ns,
        sources={file: text for file, text in sources.items() if file in files},
        details=details,
        warnings=warnings + notices + _unused(options, [main, *workers]),
    )


def _unused(options: Options | None, processes: list[Process]) -> list[Notice]:
    """A misspelt `--include` would otherwise change nothing, and say nothing."""
    seen = {name for p in processes for name in p.tables["sources"]["package"].to_pylist()}
    known = ", ".join(sorted(seen - {"", "stdlib", "torchblame"})) or "none"
    return [
        Notice("include-unused", f"--include {name} matches no package on the stacks: {known}.")
        for name in (options.include if options else ())
        if name.replace("-", "_").partition(".")[0] not in seen
    ]


def _charges(*parts: Part | None) -> list[pl.DataFrame]:
    return [part.charges for part in parts if part and part.charges is not None]


def _stacks(linked: Linked) -> pl.DataFrame:
    modules = gather(linked.modules.select("root", "path"), linked.stacks["module"])
    return linked.stacks.drop("module").with_columns(modules)


def _sources(linked: Linked) -> dict[str, str]:
    return dict(linked.table("sources").select("file", "text").iter_rows())


def _module_calls(linked: Linked) -> pl.DataFrame:
    """A recomputation is not one more call, and a compiled graph is not a module of the model."""
    calls = linked.table("module_calls")
    located = linked.locate(calls)
    module = linked.with_lines(located)["module"]
    called = (module >= 0) & (module == linked.with_lines(calls)["module"])
    calls = calls.filter(called, located["recorded"], located["kind"] == Kind.FORWARD)
    return calls.group_by("stack").agg(calls=pl.len().cast(pl.Int64))


def _step_phases(linked: Linked) -> pl.DataFrame:
    sums = linked.phases.group_by("step", "phase").agg(
        total_ns=(pl.col("end_ns") - pl.col("start_ns")).sum()
    )
    return sums.with_columns(step=at(ints(linked.steps, "step"), ints(sums, "step")))
