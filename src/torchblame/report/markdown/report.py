"""`report --markdown`."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from torchblame.analysis.breakdowns.device import work_by
from torchblame.analysis.breakdowns.lines import module_name, ranks_by_device
from torchblame.analysis.breakdowns.one_step import OneStep
from torchblame.analysis.breakdowns.steps import phases_ms, phases_per_step
from torchblame.analysis.findings.whole_run import source_line
from torchblame.analysis.memory import memory_json
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.groups import group
from torchblame.report.markdown.text import Block, code, document, sentence, table, warnings
from torchblame.report.terminal import what_if
from torchblame.report.terminal.device import kernel_label
from torchblame.report.terminal.text import figure, ms, place, plural, share, size

_TOP_ROWS = 10
_HOST = {"total_ms": "total:", "op_ms": "fwd:", "backward_ms": "bwd:", "python_ms": "py:"}
_DEVICE = {"device_ms": "GPU fwd:", "device_backward_ms": "GPU bwd:"}


def as_markdown(
    run: Run, by: Sequence[str] = (), limit: int | None = None, step: OneStep | None = None
) -> str:
    rows, title, verdict = limit or _TOP_ROWS, _title(run, step), [f"**{sentence(run.verdict)}**"]
    if step and step.sampled_lines is not None:
        return document([title, verdict, _sampled_lines(step.sampled_lines, rows)])
    if by:
        return document([title, _what_if(run), _groups(run, by, limit), warnings(run.warnings)])
    return document(
        [
            title,
            verdict,
            _what_if(run),
            _findings(run, rows),
            _budget(run),
            _step(run, step),
            *(_lines(run, rows) or [_groups(run, ["op"], rows)]),
            _modules(run, rows),
            _kernels(run, rows),
            _memory(run),
            warnings(run.warnings),
        ]
    )


def _title(run: Run, step: OneStep | None) -> Block:
    argv, summary = run.metas[0].argv, run.summary
    program = code(argv[0].replace("\\", "/").rpartition("/")[2]) if argv else "imported trace"
    facts = [f"{summary.recorded:,} of {plural(summary.seen, 'step')} recorded"]
    if step:
        facts = [f"step {step.step} alone"]
    facts += [f"mean of {run.ranks.height} ranks"] * (run.ranks.height > 1)
    return [f"## torchblame: {program}", "", f"Stage {code(run.stage)}, {', '.join(facts)}."]


def _where(row: dict[str, Any]) -> str:
    return code(place(row["file"], row["line"]) if row["file"] else row.get("function"))


def _what_if(run: Run) -> Block:
    if not (asked := run.asked):
        return []
    said = " ".join([what_if.outcome(asked), what_if.limit(asked), *what_if.remarks(asked)])
    return [f"### What if {code(what_if.title(asked))}", "", sentence(said)]


def _findings(run: Run, limit: int) -> Block:
    items = []
    for row in run.findings.head(limit).to_dicts():
        saving = size(row["saving_bytes"]) if row["saving_bytes"] else None
        saving = saving or (row["saving_ms"] and f"{ms(row['saving_ms'])} a step")
        head = [f"**{code(row['id'])}**", _where(row), saving and f"(saves about {saving})"]
        source = code(source_line(run, row["file"], row["line"]))
        parts = [" ".join(filter(None, head)), source, sentence(row["evidence"])]
        parts.append(f"Fix: {sentence(row['fix'])}")
        items.append("1. " + "\\\n   ".join(filter(None, parts)))
    if run.saving_together_ms and len(items) > 1:
        items += ["", f"Savings don't add up: together, about {ms(run.saving_together_ms)} a step."]
    return ["### Findings", "", *items] if items else []


def _budget(run: Run) -> Block:
    if not (budget := run.budget):
        return []
    lines = budget.part_lines.drop_nulls("file").unique("part", keep="first").to_dicts()
    costliest = {row["part"]: f"{_where(row)} {code(row['source'])}" for row in lines}
    rows = [
        [sentence(name), ms(took), share(took, budget.total_ms), costliest.get(name, "")]
        for name, took in budget.parts.iter_rows()
    ]
    header = ["part", "time:", "share:", "costliest line"]
    return table(f"{budget.title}: {ms(budget.total_ms)}", header, rows)


def _step(run: Run, step: OneStep | None) -> Block:
    if not run.summary.recorded_ms:
        return []
    median, whole = run.summary.median_ms, phases_ms(run)
    rows = [
        [name, figure(took), share(took, whole), *([figure(device_ms)] if run.device else [])]
        for name, device_ms, took in phases_per_step(run).iter_rows()
    ]
    # The recorded steps, whose phases these are, need not add up to the median.
    rows.append(["all", figure(whole), "", *[""] * bool(run.device)])
    title = "Phases" if median is None else f"Step: {ms(median)} median"
    if step:
        title = f"Step {step.step}: {ms(step.total_ms)}"
    return table(title, ["phase", "ms:", "share:", *(["GPU ms:"] if run.device else [])], rows)


def _per_step(run: Run, row: dict[str, Any], columns: Sequence[str]) -> list[str]:
    steps = run.summary.divisor
    return [figure(None if row[name] is None else row[name] / steps) for name in columns]


def _lines(run: Run, limit: int) -> list[Block]:
    """Workers and other threads run beside the loop, so their time is no part of the step's."""
    if not run.lines["file"].count():
        return []

    def listed(title: str, lines: pl.DataFrame, titles: dict[str, str], most: int) -> Block:
        rows = [
            [*_per_step(run, row, list(titles)), _where(row), code(row["source"])]
            for row in lines.head(most).to_dicts()
        ]
        return table(f"{title}, ms per step", [*titles.values(), "line", "source"], rows)

    lines = run.lines.sort("total_ms", descending=True, maintain_order=True)
    main, fewer = lines.filter(process="main"), max(limit // 2, 1)
    # A thread that idles can't be told from one that runs Python.
    working = main.filter(~pl.col("loop"), pl.col("total_ms") > pl.col("python_ms"))
    blocks = [
        listed("Lines by host time" if run.device else "Lines", main.filter("loop"), _HOST, limit),
        listed("DataLoader workers", lines.filter(process="worker"), _HOST, fewer),
        listed("Other threads", working, _HOST, fewer),
    ]
    if run.device:
        took = pl.sum_horizontal(*_DEVICE)
        launching = lines.filter(took > 0).sort(took, descending=True, maintain_order=True)
        on_device = listed("Lines by GPU time", launching, _DEVICE, limit)
        blocks.insert(0 if ranks_by_device(run) else 1, on_device)
    return blocks


def _sampled_lines(lines: pl.DataFrame, limit: int) -> Block:
    rows = [
        [figure(row["total_ms"]), _where(row), code(row["source"])]
        for row in lines.head(limit).to_dicts()
    ]
    title = "Lines, ms, from samples: the step was not recorded"
    return table(title, ["total:", "line", "source"], rows)


def _kernels(run: Run, limit: int) -> Block:
    if run.device is None:
        return []
    kernels = work_by(run.device, ["compute", "communication"], ["name"], ["total_ms"])
    rows = [
        [*_per_step(run, row, ["total_ms"]), code(kernel_label(row["name"]))]
        for row in kernels.head(limit).to_dicts()
    ]
    title = f"Kernels, ms per step: the GPU is busy for {ms(run.device.step.busy_ms)}"
    return table(title, ["total:", "kernel"], rows)


def _modules(run: Run, limit: int) -> Block:
    titles = {"total_ms": "total:", "forward_ms": "fwd:", "backward_ms": "bwd:"}
    titles |= {"device_ms": "GPU:"} if run.device else {}
    rows = [
        [*_per_step(run, row, list(titles)), code(row["name"]), code(row["class"])]
        for row in run.modules.with_columns(name=module_name(run.modules)).head(limit).to_dicts()
    ]
    header = [*titles.values(), "module", "class"]
    return table("Modules, ms per step, children included", header, rows)


def _memory(run: Run) -> Block:
    rows = [
        [code(device), size(memory["peak_bytes"]), _where(memory["peak_at"] or {"file": None})]
        for device, memory in (memory_json(run.memory) or {}).items()
    ]
    return table("Peak memory", ["device", "peak:", "line"], rows)


def _groups(run: Run, by: Sequence[str], limit: int | None) -> Block:
    groups = group(run, by)
    times = [name for name in groups.columns if name.endswith("_ms") and groups[name].count()]
    keys = [name for name, kind in groups.schema.items() if kind == pl.String]
    rows = [
        [
            *_per_step(run, row, times),
            *(_where(row) if key == "file" and "line" in row else code(row[key]) for key in keys),
        ]
        for row in groups.head(limit or groups.height).to_dicts()
    ]
    header = [*(f"{name.removesuffix('_ms').replace('_', ' ')}:" for name in times), *keys]
    return table(f"By {' and '.join(by)}, ms per step", header, rows)
