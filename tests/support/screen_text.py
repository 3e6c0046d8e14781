"""The terminal's report as plain text."""

from torchblame.report.terminal.console import WIDTH, render
from torchblame.report.terminal.screen import sections


def as_text(run, by=(), width=WIDTH, limit=None):
    return render(sections(run, by, width, limit), width)
