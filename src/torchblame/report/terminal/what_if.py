"""`report --what-if` in the terminal."""

import textwrap

from rich.text import Text

from torchblame.analysis.findings.whole_run import source_line
from torchblame.analysis.model.run import Run
from torchblame.analysis.replay.what_if import WhatIf
from torchblame.report.terminal import text
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import Column, grid, heading, ms, plain

_LIMITS = {
    "host": "the host",
    "thread": "another thread",
    "workers": "the DataLoader's workers",
    "device": "the GPU",
    "comm": "communication",
}
_NOTABLE = 0.005  # of the step


def _wrapped(sentence: str, width: int) -> Text:
    return Text(textwrap.indent(textwrap.fill(plain(sentence).plain, width - 2), "  "))


def title(result: WhatIf) -> str:
    return ", ".join(f"{change.target} × {change.factor:g}" for change in result.changes)


def outcome(result: WhatIf) -> str:
    before, after = result.before_ms, result.after_ms
    gain = "no change"
    if abs(after - before) > _NOTABLE * before:
        amount = f"{ms(abs(after - before))} ({text.share(abs(after - before), before)})"
        gain = f"saves {amount}" if after < before else f"costs {amount}"
    return f"A step goes from {ms(before)} to {ms(after)}: {gain}."


def limit(result: WhatIf) -> str:
    where = "" if result.rank is None else f", most of all on rank {result.rank}"
    now, was = _LIMITS[result.limited_by], _LIMITS[result.limited_before_by]
    if now == was:
        return f"It is still limited by {now}{where}."
    return f"It is then limited by {now}{where}, and no longer by {was}."


def remarks(result: WhatIf) -> list[str]:
    """Why a change does nothing, where its target has next to no work."""
    least_ms = _NOTABLE * result.before_ms
    if abs(result.after_ms - result.before_ms) > least_ms:
        return []
    return [
        f"{change.target} does next to no work in the steps that were replayed."
        + " If it waits, scale what it waits for." * (change.kind == "line")
        for change in result.changes
        if change.work_ms < least_ms
    ]


def section(run: Run, result: WhatIf, width: int) -> Section:
    rows: list[list[str | Text]] = [
        [
            f"{text.figure(took)} ms",
            text.share(took, result.after_ms),
            lane,
            text.place(file, line),
            plain(source_line(run, file, line) or function, "cyan"),
        ]
        for file, line, function, lane, took in result.lines.iter_rows()
        if took >= _NOTABLE * result.after_ms
    ]
    left = Column(left=True)
    columns = [Column("critical"), Column(), left, Column(left=True, keep_end=True), left]
    return [
        text.shorten(heading("What if", title(result)), width),
        plain(f"  {outcome(result)}", "bold"),
        *(_wrapped(sentence, width) for sentence in (limit(result), *remarks(result))),
        *(grid(columns, rows, width) if rows else []),
    ]
