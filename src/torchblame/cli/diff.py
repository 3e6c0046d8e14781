"""`torchblame diff`"""

import re
import sys
from pathlib import Path

import click

from torchblame import progress
from torchblame.cli._options import markdown_option, refuse_two_formats, say_which_run, split_commas
from torchblame.cli._tuning import uncollected
from torchblame.errors import TorchblameError, say
from torchblame.report.file_kinds import Kind
from torchblame.report.output import no_more_readable_than
from torchblame.report.overwriting import check_file


def _fraction(_ctx: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    # A bare 0.05 could mean 5% or 0.05%.
    if not (match := re.fullmatch(r"\s*\+?(\d+\.?\d*|\.\d+) ?%\s*", text)):
        raise TorchblameError(
            "bad-option", f"--fail-above {text}: the limit is a percentage. Write it like 5%"
        )
    return float(match[1]) / 100


def _runs_to_compare(numbers: tuple[int, ...], one_folder: bool) -> tuple[int | None, int | None]:
    if len(numbers) > 2:
        raise TorchblameError("bad-option", "--run is for BEFORE and AFTER. Give it at most twice.")
    if not numbers:
        return None, None
    # Nobody means to compare a run with itself.
    return numbers[0], None if one_folder and len(numbers) == 1 else numbers[-1]


@click.command("diff")
@click.argument("before", type=click.Path(path_type=Path))
@click.argument("after", type=click.Path(path_type=Path))
@click.option("--json", "to_json", is_flag=True, help="Print one JSON object instead of tables.")
@markdown_option
@click.option(
    "--html", type=click.Path(path_type=Path), metavar="FILE", help="Also write a page to FILE."
)
@click.option(
    "--fail-above",
    "limit",
    metavar="PERCENT",
    callback=_fraction,
    help="Exit 1 if the typical step, or all time after warm-up, rose by more than this (such as "
    "5%) and by more than its noise.",
)
@click.option(
    "--include", multiple=True, metavar="PKG", help="Blame this package's lines as your own."
)
@click.option(
    "--run",
    "run_numbers",
    type=int,
    multiple=True,
    metavar="N",
    help="One of a folder's runs, counted from 1. Give it twice for BEFORE and AFTER.",
)
@click.option("--rank", type=int, metavar="N", help="Compare this rank alone.")
@click.option(
    "--stage",
    metavar="NAME",
    help="train (the default), validate, or another that the recording has.",
)
def command(
    before: Path,
    after: Path,
    to_json: bool,
    markdown: bool,
    html: Path | None,
    limit: float | None,
    include: tuple[str, ...],
    run_numbers: tuple[int, ...],
    rank: int | None,
    stage: str | None,
) -> None:
    """Show what got slower or faster between two recordings or traces."""
    refuse_two_formats(to_json, markdown)
    first, second = _runs_to_compare(run_numbers, before.resolve() == after.resolve())
    if html:
        check_file(html, Kind.PAGE, [before, after])
    # Imported here, so that `--help` needn't wait for Polars.
    with uncollected():
        from torchblame.analysis.diff import compare, judge
        from torchblame.analysis.model.stages import Options
        from torchblame.reading.loading import read_run
        from torchblame.report.terminal import console
        from torchblame.report.terminal import diff as view

    options = Options(split_commas(include), stage)
    old = read_run([before], options, rank, "process", run=first)
    new = read_run([after], options, rank, "process", run=second)
    say_which_run(old, "before: ")
    say_which_run(new, "after: ")
    diff = compare(old, new, (str(before), str(after)))
    if to_json:
        sys.stdout.buffer.write(view.as_json(diff))
        sys.stdout.flush()
    elif markdown:
        from torchblame.report.markdown.diff import as_markdown

        sys.stdout.buffer.write(as_markdown(diff).encode(errors="replace"))
        sys.stdout.flush()
    else:
        console.show(view.sections(diff, console.width_of(sys.stdout)), sys.stdout)
    if html:
        from torchblame.report.html import write_diff_html

        with (
            no_more_readable_than(meta.mode for meta in (*old.metas, *new.metas)),
            progress.shown("writing the page"),
        ):
            write_diff_html(diff, html)
        say(f"wrote {html}")
    if limit is None:
        return
    fails, message = judge(diff, limit)
    if message:
        say(message)
    if fails:
        sys.exit(1)
