"""The report in a terminal: its first screen, and the views that `--by` chooses."""

import textwrap
from collections.abc import Sequence
from functools import partial

import polars as pl
from rich.text import Text

from torchblame.analysis.breakdowns.one_step import OneStep
from torchblame.analysis.findings.whole_run import source_line
from torchblame.analysis.model.run import Run
from torchblame.analysis.waits.verdict import waiting_lines
from torchblame.report.terminal import (
    budget,
    device,
    findings,
    generation,
    groups,
    lines,
    memory,
    modules,
    one_step,
    ranks,
    roofline,
    stalls,
    text,
    what_if,
)
from torchblame.report.terminal import step as step_view
from torchblame.report.terminal.console import WIDTH, Section
from torchblame.report.terminal.fitting import Form, fit
from torchblame.report.terminal.text import (
    ALL_ROWS,
    heading,
    plain,
    plural,
)

_TOP_LINES, _TOP_MODULES = 6, 8
_HEIGHT = 50
# Each mention lengthens a block by one form, if the screen has room for it.
_BY_WORTH = (
    *("ranks", "findings", "device", "lines", "modules", "step", "lines", "device"),
    *("findings", "lines", "modules", "memory", "device"),
)
_THE_REST = "Shortened to fit one screen. `torchblame report --top 10` has the rest."
_USUAL_WAYS = (None, "optimizer", "manual", "run")  # of finding steps, which need no mention


def sections(
    run: Run,
    by: Sequence[str] = (),
    width: int = WIDTH,
    limit: int | None = None,
    step: OneStep | None = None,
    with_roofline: bool = False,
) -> list[Section]:
    """`limit` is the most rows in a table; without it, a `--by` view has them all."""
    if step and step.sampled_lines is not None:
        sampled = one_step.section(step, width, limit or _TOP_LINES)
        return [_title(run, width, step), [plain(run.verdict, "bold")], sampled]
    if by or with_roofline or run.asked:
        return [
            _title(run, width, step),
            what_if.section(run, run.asked, width) if run.asked else [],
            *(_view(run, by, width, limit, step) if by else []),
            *(roofline.sections(run, width, limit) if with_roofline else []),
            warning_section(run.warnings, width),
        ]
    blocks = _first_screen(run, width, limit, step)
    if limit:
        return [section for forms in blocks.values() for section in forms[0]()]
    return fit(blocks, _BY_WORTH, _HEIGHT, width, [text.shorten(plain(_THE_REST, "dim"), width)])


def _first_screen(
    run: Run, width: int, limit: int | None, step: OneStep | None
) -> dict[str, list[Form]]:
    """Its blocks from top to bottom, each in full and then in its shorter forms."""

    def opening() -> list[Section]:
        whole_run = budget.section(run.budget, width, limit, run.once(waiting_lines), run.complete)
        news = [
            memory.out_of_memory_section(run, width),
            [plain(run.verdict, "bold")],
            stalls.section(run.stall, width, lambda file, line: source_line(run, file, line)),
        ]
        return [
            _title(run, width, step),
            *([*news, whole_run] if run.stall else [whole_run, *news]),
        ]

    def advice(in_full: int | None) -> list[Section]:
        return [findings.section(run, width, in_full), generation.section(run)]

    def phases(brief: bool) -> list[Section]:
        if run.stall and run.steps.is_empty():
            return []
        return [[*step_view.section(run, width, step, brief), *roofline.headline(run, width)]]

    def source_lines(rows: int, lists: int | None = None) -> list[Section]:
        found = [*filter(None, lines.sections(run, width, rows, brief=limit is None))]
        return [*found[:lists], _operators_for_want_of_lines(run, width, rows)]

    def tree(rows: int) -> list[Section]:
        return [modules.section(run, width, rows, fold=True)]

    return {
        "opening": [opening],
        "findings": [partial(advice, in_full) for in_full in (limit, 2, 1)],
        "step": [partial(phases, brief) for brief in (False, True)],
        "ranks": [lambda: [ranks.section(run, width)], list],
        "lines": [
            partial(source_lines, *form) for form in ([limit or _TOP_LINES], [4], [3], [3, 1])
        ],
        "modules": [partial(tree, limit or _TOP_MODULES), partial(tree, 4), list],
        "device": [
            partial(device.sections, run, width, *form) for form in ([limit], [2], [3, 2], [1, 1])
        ],
        "memory": [
            lambda: [memory.section(run, width, limit)],
            lambda: [memory.section(run, width, brief=True)],
        ],
        "warnings": [lambda: [warning_section(run.warnings, width)]],
    }


def _view(
    run: Run, by: Sequence[str], width: int, limit: int | None, step: OneStep | None
) -> Sequence[Section]:
    match list(by):
        case ["line"] if any(found := lines.sections(run, width, limit or ALL_ROWS)):
            return found
        case ["module"] if run.modules.height:
            return [modules.section(run, width, limit or ALL_ROWS)]
        case ["phase"]:
            return [step_view.section(run, width, step)]
        case ["kernel"] if run.device:
            return device.kernel_sections(run, width, limit)
        case ["region"]:
            return [groups.regions(run, width, limit)]
    return [groups.section(run, by, width, limit)]


def _title(run: Run, width: int, step: OneStep | None) -> Section:
    summary, meta = run.summary, run.metas[0]
    if not run.whole_run:
        facts = ["imported trace", plural(summary.seen, "step") if summary.seen else "no steps"]
    else:
        program = meta.argv[0].replace("\\", "/").rpartition("/")[2] if meta.argv else ""
        steps = f"{summary.recorded:,} of {plural(summary.seen, f'{run.stage} step')} recorded"
        facts = [program, steps, f"{run.recorder} recorder" * (meta.lines == "traced")]
        if summary.found_by not in _USUAL_WAYS:
            facts.insert(2, f"found by {summary.found_by}")
    if step:
        facts[1] = f"{run.stage} step {step.step} alone"
    if run.ranks.height > 1:
        facts.append(f"mean of {run.ranks.height} ranks")
    elif (meta.world_size or 1) > 1:
        facts.append(f"rank {meta.rank}")
    title = [text.shorten(heading("torchblame", " · ".join(filter(None, facts))), width)]
    if others := [stage for stage in run.stages if stage != run.stage]:
        title.append(plain("Also recorded: " + ", ".join(f"--stage {s}" for s in others), "dim"))
    return title


def _operators_for_want_of_lines(run: Run, width: int, limit: int) -> Section:
    if run.lines["file"].count() or run.ops.is_empty():
        return []
    return groups.section(run, ["op"], width, limit, with_shapes=False)


def warning_section(warnings: pl.DataFrame, width: int) -> Section:
    out = []
    for id, message in warnings.iter_rows():
        label = plain(f"warning [{id}]:").plain
        whole = f"{label} {plain(message).plain}"
        wrapped = Text(textwrap.fill(whole, width, subsequent_indent="  ", break_on_hyphens=False))
        wrapped.stylize("yellow", 0, len(label))
        out.append(wrapped)
    return out
