"""The findings, at the top of the terminal report."""

import textwrap
from typing import Any

from rich.text import Text

from torchblame.analysis.findings.whole_run import source_line
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.contention import queued_share
from torchblame.report.terminal import text
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import heading, plain

_IN_FULL = 3  # the others get a line each
_BUSY = 0.2
_INDENT = " " * 5


def section(run: Run, width: int, limit: int | None = None) -> Section:
    if run.findings.is_empty():
        return []
    out = [heading("Findings", "with the estimated saving a step, and its share of the run")]
    if (queued := run.once(queued_share)) >= _BUSY:
        note = f"The machine was busy: {queued:.0%} of the loop's time is waiting for a core."
        out.append(plain(f"  {note}", "dim"))
    for number, finding in enumerate(run.findings.iter_rows(named=True), 1):
        out.append(_title(number, finding, width))
        if number > (limit or _IN_FULL):
            continue
        if source := source_line(run, finding["file"], finding["line"]):
            out.append(text.shorten(plain(_INDENT + source, "cyan"), width))
        out += [
            _paragraph("", finding["evidence"], width),
            _paragraph("Fix: ", finding["fix"], width),
        ]
    notes = []
    if run.saving_together_ms:
        notes.append(f"Savings overlap. Together: ~{text.ms(run.saving_together_ms)} a step.")
    if run.findings.height > (limit or _IN_FULL):
        notes.append("All in full: --top 0")
    if notes:
        out.append(_paragraph("", " ".join(notes), width, "dim"))
    return out


def _title(number: int, finding: dict[str, Any], width: int) -> Text:
    places = [
        finding["file"] and text.place(finding["file"], finding["line"]),
        None if finding["rank"] is None else f"rank {finding['rank']}",
        finding["module"],
    ]
    saving = text.ms(finding["saving_ms"])
    if finding["run_share"]:
        saving += f" ({text.share(finding['run_share'], 1)})"
    if finding["saving_bytes"] is not None:
        size = text.size(finding["saving_bytes"])
        saving = f"{saving}, {size}" if finding["saving_ms"] else size
    right = plain(f"  saves ~{saving}" * (saving != text.UNKNOWN), "green")
    left = Text.assemble(
        f"{number:>3}. ",
        plain(finding["id"], "bold"),
        plain("  " + " · ".join(filter(None, places))),
    )
    left = text.shorten(left, width - right.cell_len)
    return Text.assemble(left, " " * (width - right.cell_len - left.cell_len), right)


def _paragraph(label: str, words: str, width: int, style: str = "") -> Text:
    filled = textwrap.fill(label + plain(words).plain, width - len(_INDENT), break_on_hyphens=False)
    paragraph = Text(textwrap.indent(filled, _INDENT), style)
    paragraph.stylize("bold", 0, len(_INDENT + label))
    return paragraph
