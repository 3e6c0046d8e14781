"""`torchblame plan` in the terminal."""

import textwrap

from rich.text import Text

from torchblame.analysis.plan import wording
from torchblame.analysis.plan.results import Peak, Plan
from torchblame.errors import printable
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import (
    PLAIN,
    Column,
    bar,
    grid,
    heading,
    place,
    plain,
    share,
    shorten,
    size,
)

_TOP_LINES, _BAR_WIDTH = 5, 24
_LEFT = Column(left=True)


def sections(plan: Plan, width: int) -> list[Section]:
    warnings = [
        line
        for notice in plan.warnings
        for line in _wrapped(f"warning [{notice.id}]: {notice.message}", width, "yellow", "")
    ]
    asked = plan.predicted != plan.recorded
    return [
        _recorded(plan, width) + ([] if asked else _split(plan.recorded, width)),
        _predicted(plan.predicted, width) if asked else [],
        _verdict(plan, width, asked),
        warnings,
    ]


def _wrapped(text: str | None, width: int, style: str = "", indent: str = "  ") -> list[Text]:
    lines = textwrap.wrap(printable(text or ""), width - len(indent), break_on_hyphens=False)
    return [plain(indent + line, style) for line in lines]


def _title(title: str, peak: Peak, width: int) -> Text:
    batch = f"batch {peak.batch:,}: " if peak.batch else ""
    known = size(peak.peak_bytes) if peak.peak_bytes else None
    amount = known or f"{size(peak.least_bytes)} to {size(peak.most_bytes)}"
    where = f" at {place(peak.file, peak.line)}" if peak.file else ""
    when = f"  in {peak.phase}{where}" if peak.phase not in (None, "other") else f" {where}"
    parts = heading(title), plain(f"  {batch}{amount} peak"), plain(when, "dim")
    return shorten(Text.assemble(*parts), width)


def _recorded(plan: Plan, width: int) -> list[Text]:
    rank = f" of rank {plan.rank}" if plan.rank else ""
    step = f"From {plan.stage} step {plan.step}{rank}, on {plan.device}"
    if others := [f"{batch:,}" for batch in plan.recorded_batches[:-1]]:
        step += f", and the recording at {' and '.join(others)}"
    text = f"{step}. {wording.batch_source(plan) or ''}"
    return [_title("Recorded", plan.recorded, width), *_wrapped(text, width, "dim")]


def _predicted(peak: Peak, width: int) -> list[Text]:
    lines = [_title("Predicted", peak, width)]
    if peak.checkpointed:
        text = f"Checkpointing {wording.modules(peak)} adds {wording.added_time(peak)}."
        lines += _wrapped(text, width)
    return lines + _split(peak, width)


def _split(peak: Peak, width: int) -> list[Text]:
    whole = peak.peak_bytes or 0
    parts = [
        (
            part.replace("_", " "),
            size(held),
            share(held, whole),
            bar([(held, PLAIN)], whole, _BAR_WIDTH),
        )
        for part, held in (peak.parts or {}).items()
        if held
    ]
    lines = [
        (size(one.bytes), one.part.replace("_", " "), place(one.file, one.line), one.source or "")
        for one in peak.lines[:_TOP_LINES]
    ]
    held = Column("held" if whole else "in doubt")
    columns = [held, Column("as", left=True), Column("line", left=True, keep_end=True), _LEFT]
    return grid([_LEFT, Column(), Column(), _LEFT], parts, width) + grid(columns, lines, width)


def _verdict(plan: Plan, width: int, asked: bool) -> list[Text]:
    if plan.memory_bytes is None:
        hint = "Ask with --batch N, --checkpoint 'blocks.*' or --memory 24GiB."
        return [] if asked else _wrapped(hint, width, "dim", "")
    verdict = {True: "fits", False: "does not fit", None: "may or may not fit"}[plan.fits]
    title = f"batch {plan.predicted.batch:,} {verdict} in {size(plan.memory_bytes)}"
    beside = "Python and libraries" if plan.device == "cpu" else "the driver and fragmentation"
    return [
        shorten(Text.assemble(heading("Plan"), plain(f"  {title}")), width),
        *_wrapped(wording.largest_batch(plan), width, "bold"),
        *_wrapped(wording.what_to_checkpoint(plan), width, "bold"),
        *_wrapped(f"Only tensors are counted: {beside} need room too.", width, "dim"),
    ]
