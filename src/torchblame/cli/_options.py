"""What several verbs' options have in common."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from torchblame.errors import TorchblameError, say

if TYPE_CHECKING:
    from torchblame.analysis.model.run import Run

run_option = click.option(
    "--run",
    "run_number",
    type=int,
    metavar="N",
    help="One of a folder's runs, counted from 1.  [default: the newest]",
)
markdown_option = click.option(
    "--markdown", is_flag=True, help="Print Markdown, for a pull request."
)


def refuse_two_formats(to_json: bool, markdown: bool) -> None:
    if to_json and markdown:
        raise TorchblameError("bad-option", "--json and --markdown both print to stdout. Give one.")


def say_which_run(run: "Run", side: str = "") -> None:
    """For the verbs that don't show a run's warnings."""
    for message in run.warnings.filter(id="other-runs")["message"]:
        say(f"warning [other-runs]: {side}{message}")


def split_commas(values: Iterable[str]) -> tuple[str, ...]:
    """For options that may be repeated, or joined with commas."""
    return tuple(item.strip() for value in values for item in value.split(","))
