"""The report as one HTML file that needs no server and no network.

The front end's source is in web/, and web/src/payload.ts describes the data that it is given.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from torchblame.analysis.model.run import Run
from torchblame.report.frame import framed
from torchblame.report.html.diff import diff_payload
from torchblame.report.html.document import document, write_document
from torchblame.report.html.payload import report_payload

if TYPE_CHECKING:
    from torchblame.analysis.diff.results import Diff

__all__ = ["inline_html", "write_diff_html", "write_html"]


def write_html(run: Run, path: Path) -> None:
    write_document(document(report_payload(run)), path)


def write_diff_html(diff: Diff, path: Path) -> None:
    write_document(document(diff_payload(diff)), path)


def inline_html(run: Run) -> str:
    """For a notebook."""
    return framed(document(report_payload(run)))
