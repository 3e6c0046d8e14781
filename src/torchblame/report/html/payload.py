"""Everything that the report's page shows, as `Report` in web/src/payload.ts."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.breakdowns.lines import (
    LineDetails,
    costliest_lines,
    line_details,
    ranks_by_device,
    time_without_line,
)
from torchblame.analysis.breakdowns.modules import module_outline
from torchblame.analysis.breakdowns.ranks import missing_ranks, ranks_per_step
from torchblame.analysis.breakdowns.steps import phases_ms, phases_per_step
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stages import PHASES
from torchblame.analysis.time.call_tree import CallTree, call_tree
from torchblame.analysis.time.generation import GENERATION
from torchblame.analysis.time.timeline import Timeline, step_timeline
from torchblame.errors import TorchblameError
from torchblame.report.html import graphs
from torchblame.report.html.budget import budget_lines, budget_view
from torchblame.report.html.critical import critical_lines, critical_view
from torchblame.report.html.device import device_lines, device_view, kernel_rows
from torchblame.report.html.document import Payload, encode
from torchblame.report.html.figures import LONGEST_NAME, Row, rounded, rows
from torchblame.report.html.lines import LineIndex
from torchblame.report.html.memory import memory_lines, memory_views
from torchblame.report.html.roofline import collective_rows, roofline_lines, roofline_view
from torchblame.report.html.stalls import stall_lines, stall_rows
from torchblame.report.terminal.text import figure, ms, plural
from torchblame.report.title import title_of
from torchblame.store.schema import FrameKind

MOST_BYTES = 4_500_000
_NOTABLE_OVERHEAD = 0.05

# What a page holds at most. If that is still too large, all are halved until it fits.
_LIMITS = {
    "lines": 2_000,
    "source": 1_500_000,
    "modules": 6_000,
    "names": 2_000,
    "frames": 15_000,
    "events": 40_000,
}
_VIEWS_LINES = memory_lines, budget_lines, stall_lines, device_lines, critical_lines, roofline_lines


def report_payload(run: Run) -> Payload:
    tree, details = call_tree(run, every_frame=False), line_details(run)
    try:
        timeline = step_timeline(run)
    except TorchblameError:  # it reads the input again, which a pipe or a deleted file can't give
        timeline = None
    for halvings in range(6):
        limits = {key: limit >> halvings for key, limit in _LIMITS.items()}
        payload = _payload(run, tree, details, timeline, limits)
        if len(encode(payload).encode()) <= MOST_BYTES:
            break
    return payload


def _payload(
    run: Run,
    tree: CallTree,
    details: LineDetails,
    timeline: Timeline | None,
    limits: dict[str, int],
) -> Payload:
    summary, straggler = run.summary, run.rank_comparison.straggler
    index = LineIndex(run, limits["lines"], _pointed_at(run))
    regions = run.regions.select("name", pl.col("calls", "total_ms") / summary.divisor)

    return {
        "kind": "report",
        "title": title_of(run),
        "facts": list(_facts(run)),
        "verdict": run.verdict,
        "remarks": list(_remarks(run)),
        "per": "step" if summary.seen or run.whole_run else "trace",
        "imported": not run.whole_run,
        "function_lines": FrameKind.FUNCTION_START in run.stacks["frame_kind"],
        "device_bound": ranks_by_device(run),
        "device": device_view(run, index),
        "critical": critical_view(run, index),
        "steps": {
            "seen": summary.seen,
            "recorded": summary.recorded,
            "median_ms": rounded(summary.median_ms),
            "mean_ms": rounded(phases_ms(run)),
        },
        "phases": rows(phases_per_step(run)),
        "budget": budget_view(run, index),
        "stalls": stall_rows(run, index),
        "history": graphs.history(run, index),
        "files": index.files(limits["source"]),
        "lines": index.lines(details),
        "unblamed": rows(time_without_line(run)),
        "modules": _modules(run, index, limits["modules"]),
        "ops": _operators(run, index, limits["names"]),
        "kernels": kernel_rows(run, limits["names"]),
        "regions": rows(regions.head(limits["names"]).rename({"total_ms": "ms"})),
        "flame": graphs.flame(run, tree, index, limits["frames"]),
        "timeline": timeline and graphs.timeline(timeline, index, limits["events"]),
        "memory": memory_views(run, index),
        "roofline": roofline_view(run, index),
        "collectives": collective_rows(run),
        "ranks": _ranks(run),
        "missing_ranks": missing_ranks(run),
        "straggler": straggler
        and {
            "rank": straggler.rank,
            "loss_ms": straggler.loss_ms,
            "line": index.id(straggler.file, straggler.line),
            "line_ms": straggler.line_ms,
        },
        "findings": _findings(run, index),
        "saving_together_ms": rounded(run.saving_together_ms),
        "warnings": [*run.warnings.to_dicts(), *_cuts(run, index, limits)],
    }


def _pointed_at(run: Run) -> Iterator[tuple[str, int]]:
    """The lines that some view leads to, however little they cost."""
    for table in (run.findings, graphs.longest_spikes(run)):
        yield from table.select("file", "line").iter_rows()
    if (straggler := run.rank_comparison.straggler) and straggler.file and straggler.line:
        yield straggler.file, straggler.line
    for lines in _VIEWS_LINES:
        yield from lines(run)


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
    if speed := run.results[GENERATION]:
        decode = "" if speed.decode_ms is None else f", decode {ms(speed.decode_ms)} a token"
        rate = f"{figure(speed.tokens_per_s)} tokens a second"
        yield f"{rate}: prefill {ms(speed.prefill_ms)}{decode}."
    apart = {
        "start-up": None if run.budget else summary.startup_ms,
        plural(summary.warmup, "warm-up step"): summary.warmup_ms,
        "compiling": summary.compile_ms,
    }
    if parts := [f"{what} {ms(took)}" for what, took in apart.items() if took]:
        yield f"Apart from the steady steps: {', '.join(parts)}."
    if summary.overhead is not None and summary.overhead >= _NOTABLE_OVERHEAD:
        yield f"Recorded steps ran {summary.overhead:.0%} slower than unrecorded ones nearby."


def _modules(run: Run, index: LineIndex, limit: int) -> list[Row]:
    table = module_outline(run, limit)
    table = table.with_columns(index.ids(table), pl.col("class").fill_null(""))
    modules = rows(table.drop("file"))
    for module in reversed(modules):
        root, path = module.pop("root"), module["path"]
        above = "" if module["parent"] is None else modules[module["parent"]]["path"]
        name = path.removeprefix(f"{above}.") or root
        module["name"] = ".".join(path.split(".")[-2:]) if name.isdigit() else name
    for module in modules:
        module["path"] = module.pop("full_name")
    return modules


def _operators(run: Run, index: LineIndex, limit: int) -> list[Row]:
    lines = costliest_lines(run, ["op"])
    lines = lines.select(index.ids(lines), name="op")
    ops = run.ops.head(limit).join(lines, on="name", how="left", maintain_order="left")
    figures = pl.col("calls", "self_ms", "total_ms", "device_ms", "flops") / run.summary.divisor
    return rows(ops.select("name", "line", figures).rename({"total_ms": "ms"}))


def _ranks(run: Run) -> list[Row]:
    phases = pl.struct(pl.col(PHASES).round_sig_figs(5))
    return rows(ranks_per_step(run).with_columns(phases=phases).drop(PHASES))


def _findings(run: Run, index: LineIndex) -> list[Row]:
    found = run.findings
    return rows(
        found.select(
            "id",
            pl.col("^(evidence|fix)$"),
            "saving_ms",
            "saving_bytes",
            "run_share",
            index.ids(found),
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
