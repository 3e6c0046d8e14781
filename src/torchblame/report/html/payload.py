"""Everything that the report's page shows, as `Report` in web/src/payload.ts."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.model.run import Run
from torchblame.analysis.time.call_tree import CallTree, call_tree
from torchblame.analysis.time.modules import enclosing_paths
from torchblame.analysis.time.timeline import Timeline, step_timeline
from torchblame.errors import TorchblameError
from torchblame.report.html import graphs
from torchblame.report.html.document import Payload, encode
from torchblame.report.html.figures import LONGEST_NAME, Row, rounded, rows
from torchblame.report.html.lines import LineIndex, is_device_bound, unblamed
from torchblame.report.html.memory import memory_lines, memory_views
from torchblame.report.terminal.text import ms, plural
from torchblame.report.title import title_of
from torchblame.store.schema import FrameKind

MOST_BYTES = 4_500_000
_NOTABLE_OVERHEAD = 0.1

# What a page holds at most. If that is still too large, all are halved until it fits.
_LIMITS = {
    "lines": 2_000,
    "source": 1_500_000,
    "modules": 6_000,
    "names": 2_000,
    "frames": 15_000,
    "events": 40_000,
}


def report_payload(run: Run) -> Payload:
    tree = call_tree(run, every_frame=False)
    try:
        timeline = step_timeline(run)
    except TorchblameError:  # it reads the input again, which a pipe or a deleted file can't give
        timeline = None
    for halvings in range(6):
        limits = {key: limit >> halvings for key, limit in _LIMITS.items()}
        payload = _payload(run, tree, timeline, limits)
        if len(encode(payload).encode()) <= MOST_BYTES:
            break
    return payload


def _payload(
    run: Run, tree: CallTree, timeline: Timeline | None, limits: dict[str, int]
) -> Payload:
    summary, straggler = run.summary, run.rank_comparison.straggler
    pointed_at = [*run.findings.select("file", "line").iter_rows(), *memory_lines(run)]
    pointed_at += [(straggler.file, straggler.line)] if straggler else []
    index = LineIndex(run, limits["lines"], pointed_at)
    calls, total_ms = pl.col("calls") / summary.divisor, pl.col("total_ms") / summary.divisor
    device_ms = pl.col("device_ms") / summary.divisor

    def named(table: pl.DataFrame | None) -> list[Row]:
        return (
            []
            if table is None
            else rows(table.head(limits["names"]).select("name", calls, ms=total_ms))
        )

    return {
        "kind": "report",
        "title": title_of(run),
        "facts": list(_facts(run)),
        "verdict": run.verdict,
        "remarks": list(_remarks(run)),
        "per": "step" if summary.seen or run.whole_run else "trace",
        "imported": not run.whole_run,
        "function_lines": FrameKind.FUNCTION_START in run.stacks["frame_kind"],
        "device_bound": is_device_bound(run),
        "device_busy": run.device.busy_share if run.device else None,
        "steps": {
            "seen": summary.seen,
            "recorded": summary.recorded,
            "median_ms": rounded(summary.median_ms),
            "mean_ms": rounded(summary.recorded_ms / summary.divisor),
        },
        "phases": rows(run.phases.select("name", device_ms, ms=total_ms)),
        "history": graphs.history(run),
        "files": index.files(limits["source"]),
        "lines": index.lines(),
        "unblamed": unblamed(run),
        "modules": _modules(run, index, limits["modules"]),
        "ops": _operators(run, index, limits["names"]),
        "kernels": named(run.kernels),
        "regions": named(run.regions),
        "flame": graphs.flame(run, tree, index, limits["frames"]),
        "timeline": timeline and graphs.timeline(timeline, index, limits["events"]),
        "memory": memory_views(run, index),
        "ranks": _ranks(run),
        "straggler": straggler
        and {
            "rank": straggler.rank,
            "loss_ms": straggler.loss_ms,
            "line": index.id(straggler.file, straggler.line),
            "line_ms": straggler.line_ms,
        },
        "findings": _findings(run, index),
        "warnings": [*run.warnings.to_dicts(), *_cuts(run, index, limits)],
    }


def _facts(run: Run) -> Iterator[str]:
    meta = run.metas[0]
    if not run.complete:
        yield "incomplete"
    if len(run.stages) > 1 or run.stage != "train":
        yield f"{run.stage} stage"
    yield from filter(None, dict.fromkeys(meta.devices.values()) or [meta.cpu])
    if version := meta.versions.get("torch"):
        yield f"torch {version}"
    yield "torch.profiler trace" if not run.whole_run else f"{run.recorder} recorder"


def _remarks(run: Run) -> Iterator[str]:
    summary = run.summary
    if error := next((meta.error for meta in run.metas if meta.error), None):
        yield f"The program ended with {error[:LONGEST_NAME].rstrip('.')}."
    if run.device and run.device.verdict not in run.verdict:
        yield run.device.verdict
    apart = {
        "start-up": summary.startup_ms,
        plural(summary.warmup, "warm-up step"): summary.warmup_ms,
        "compiling": summary.compile_ms,
    }
    if parts := [f"{what} {ms(took)}" for what, took in apart.items() if took]:
        yield f"Apart from the steady steps: {', '.join(parts)}."
    if summary.overhead is not None and summary.overhead >= _NOTABLE_OVERHEAD:
        yield f"Recorded steps ran {summary.overhead:.0%} slower than unrecorded ones nearby."


def _top_lines(costs: pl.DataFrame, index: LineIndex, keys: list[str]) -> pl.DataFrame:
    """The keys, and the id of the costliest `line` for each."""
    lines = costs.drop_nulls("file").group_by(*keys, "file", "line").agg(ms=index.cost.sum())
    top = lines.sort(-pl.col("ms"), "file", "line").unique(keys, keep="first")
    return top.select(*keys, index.ids(top))


def _modules(run: Run, index: LineIndex, limit: int) -> list[Row]:
    keys = ["root", "path"]
    paths = run.costs["path"].drop_nulls().unique()
    within = [(path, outer) for path in paths for outer in (path, *enclosing_paths(path))]
    within_table = pl.DataFrame(within, {"path": pl.String, "outer": pl.String}, orient="row")
    sums = pl.sum("total_ms", "device_ms", "device_backward_ms")
    costs = run.costs.group_by(*keys, "file", "line").agg(sums).join(within_table, on="path")
    lines = _top_lines(costs.with_columns(path="outer"), index, keys)
    table = run.modules.head(limit).join(lines, on=keys, how="left", maintain_order="left")
    figures = pl.col("calls", "forward_ms", "backward_ms", "device_ms") / run.summary.divisor
    table = table.select(*keys, pl.col("class").fill_null(""), "line", "peak_bytes", figures)
    # Parents first; within a level, the costliest first.
    depth = pl.col("path").str.count_matches(".", literal=True) + (pl.col("path") != "")
    modules = rows(table.sort(depth, maintain_order=True))
    ids = {(module["root"], module["path"]): id for id, module in enumerate(modules)}
    for module in modules:
        root, path = module.pop("root"), module["path"]
        above = next((outer for outer in enclosing_paths(path) if (root, outer) in ids), None)
        name = path.removeprefix(f"{above}.") if above else path or root
        module["parent"] = ids.get((root, above))
        module["name"] = ".".join(path.split(".")[-2:]) if name.isdigit() else name
        module["path"] = path or root
    return modules


def _operators(run: Run, index: LineIndex, limit: int) -> list[Row]:
    lines = _top_lines(run.costs, index, ["op"]).rename({"op": "name"})
    ops = run.ops.head(limit).join(lines, on="name", how="left", maintain_order="left")
    figures = pl.col("calls", "self_ms", "total_ms", "device_ms", "flops") / run.summary.divisor
    return rows(ops.select("name", "line", figures).rename({"total_ms": "ms"}))


def _ranks(run: Run) -> list[Row]:
    comparison = run.rank_comparison
    steps = pl.col("rank").replace_strict(comparison.recorded_steps, default=1)
    sums = pl.col("wait_ms", "device_busy_ms", "comm_ms", "comm_overlap_ms")
    ranks = rows(comparison.table.select("rank", "median_ms", sums / steps))
    phases: dict[int, Row] = {rank["rank"]: {} for rank in ranks}
    for rank, name, total_ms in comparison.phases.select("rank", "name", "total_ms").iter_rows():
        phases[rank][name] = rounded(total_ms)
    return [{**rank, "phases": phases[rank["rank"]]} for rank in ranks]


def _findings(run: Run, index: LineIndex) -> list[Row]:
    found = run.findings
    return rows(
        found.select(
            "id", pl.col("^(evidence|fix)$"), "saving_ms", "saving_bytes", index.ids(found)
        )
    )


def _cuts(run: Run, index: LineIndex, limits: dict[str, int]) -> Iterator[Row]:
    left_out = {
        "lines": index.left_out,
        "modules": run.modules.height - limits["modules"],
        "operators": run.ops.height - limits["names"],
        "kernels": 0 if run.kernels is None else run.kernels.height - limits["names"],
        "regions": run.regions.height - limits["names"],
    }
    if cuts := [f"{count:,} {what}" for what, count in left_out.items() if count > 0]:
        message = f"this page leaves out the cheapest {', '.join(cuts)}. `report --json` has all."
        yield {"id": "page-trimmed", "message": message}
