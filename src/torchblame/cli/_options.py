"""What several verbs' options have in common."""

from collections.abc import Iterable

import click

run_option = click.option(
    "--run",
    "run_number",
    type=int,
    metavar="N",
    help="One of a folder's runs, counted from 1.  [default: the newest]",
)


def split_commas(values: Iterable[str]) -> tuple[str, ...]:
    """For options that may be repeated, or joined with commas."""
    return tuple(item.strip() for value in values for item in value.split(","))
