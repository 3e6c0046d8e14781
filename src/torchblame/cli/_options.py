"""What several verbs' options have in common."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from torchblame.errors import say

if TYPE_CHECKING:
    from torchblame.analysis.model.run import Run

run_option = click.option(
    "--run",
    "run_number",
    type=int,
    metavar="N",
    help="One of a folder's runs, counted from 1.  [default: the newest]",
)


def say_which_run(run: "Run", side: str = "") -> None:
    """For the verbs that don't show a run's warnings."""
    for message in run.warnings.filter(id="other-runs")["message"]:
        say(f"warning [other-runs]: {side}{message}")


def split_commas(values: Iterable[str]) -> tuple[str, ...]:
    """For options that may be repeated, or joined with commas."""
    return tuple(item.strip() for value in values for item in value.split(","))
