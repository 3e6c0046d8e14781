"""`torchblame report`."""

import sys
from pathlib import Path
from typing import Literal

import click

from torchblame import progress
from torchblame.cli._options import markdown_option, refuse_two_formats, run_option, split_commas
from torchblame.cli._peaks import given_peak, roofline_options
from torchblame.cli._tuning import uncollected
from torchblame.errors import TorchblameError, say
from torchblame.report.file_kinds import Kind
from torchblame.report.output import no_more_readable_than
from torchblame.report.overwriting import check_file

_GROUPINGS = ("line", "function", "module", "op", "phase", "kernel", "region", "stack")


def _keys(by: tuple[str, ...]) -> list[str]:
    keys = list(dict.fromkeys(split_commas(by)))
    for key in keys:
        if key not in _GROUPINGS:
            raise TorchblameError(
                "bad-grouping",
                f"--by doesn't know {key!r}. Choose from {', '.join(_GROUPINGS)}, or join several "
                "with commas: --by op,line.",
            )
    return keys


@click.command("report")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option("--json", "to_json", is_flag=True, help="Print one JSON object instead of tables.")
@markdown_option
@click.option(
    "--by",
    multiple=True,
    metavar="KEYS",
    help=f"Group by {', '.join(_GROUPINGS)}, or several: op,line.",
)
@click.option(
    "--top", type=click.IntRange(min=0), metavar="N", help="Show N rows of each table; 0 for all."
)
@click.option(
    "--html", type=click.Path(path_type=Path), metavar="FILE", help="Also write a page to FILE."
)
@click.option(
    "--include", multiple=True, metavar="PKG", help="Blame this package's lines as your own."
)
@roofline_options
@run_option
@click.option("--rank", type=int, metavar="N", help="Report on this rank alone.")
@click.option(
    "--stage",
    metavar="NAME",
    help="train (the default), validate, or another that the recording has.",
)
@click.option("--step", type=click.IntRange(min=0), metavar="N", help="Report on this step alone.")
@click.option(
    "--what-if",
    multiple=True,
    metavar="TARGET=FACTOR",
    help="The step's time if TARGET took FACTOR times as long: FILE:LINE, a module's path, a "
    "kernel's name, a phase or comm. May be repeated.",
)
@click.option(
    "--engine",
    type=click.Choice(["process", "ray"]),
    default="process",
    help="Where the traces of many ranks are read: local processes, or a Ray cluster.",
)
@click.option("--launch", hidden=True)
@click.option("--process", hidden=True)
def command(
    paths: tuple[Path, ...],
    to_json: bool,
    markdown: bool,
    by: tuple[str, ...],
    top: int | None,
    html: Path | None,
    include: tuple[str, ...],
    roofline: bool,
    peak_tflops: tuple[str, ...],
    peak_bandwidth: float | None,
    run_number: int | None,
    rank: int | None,
    stage: str | None,
    step: int | None,
    what_if: tuple[str, ...],
    engine: Literal["process", "ray"],
    launch: str | None,
    process: str | None,
) -> None:
    """Report on a recording, a torch.profiler trace or a folder of traces.

    With no PATH, it is the newest recording in torchblame-runs.
    """
    keys = _keys(by)
    refuse_two_formats(to_json, markdown)
    if roofline and markdown:
        raise TorchblameError(
            "bad-option", "--roofline has no Markdown form. Leave out one of them."
        )
    if html and not launch:  # `run` has looked, and its summary is wanted whatever has changed
        check_file(html, Kind.PAGE, paths)
    # Imported here, so that `--help` needn't wait for Polars.
    with uncollected():
        if engine == "process" and any(path.is_file() for path in paths):
            from torchblame.importers.parsing.files import parsing_ahead

            click.get_current_context().with_resource(parsing_ahead(paths))
        from torchblame.analysis.breakdowns.one_step import one_step
        from torchblame.analysis.model.stages import Options
        from torchblame.analysis.replay.what_if import parse_changes
        from torchblame.reading.loading import read_run
        from torchblame.report.terminal.text import ALL_ROWS

    factors = parse_changes(what_if)
    peak = given_peak(peak_tflops, peak_bandwidth)
    packages = split_commas(include)
    run = read_run(
        paths, Options(packages, stage, step=step), rank, engine, launch, process, run=run_number
    )
    run.roofline = run.roofline and run.roofline.with_peak(peak)
    chosen = None
    if step is not None:
        run, chosen = one_step(run, step)
    if factors:
        run.asked = run.what_if(factors)
    limit = ALL_ROWS if top == 0 else top
    if to_json:
        from torchblame.report.json_report import as_json

        sys.stdout.buffer.write(as_json(run, keys, chosen))
        sys.stdout.flush()
    elif markdown:
        from torchblame.report.markdown.report import as_markdown

        sys.stdout.buffer.write(as_markdown(run, keys, limit, chosen).encode(errors="replace"))
        sys.stdout.flush()
    else:
        from torchblame.report.terminal import console, screen

        width = console.width_of(sys.stdout)
        console.show(screen.sections(run, keys, width, limit, chosen, roofline), sys.stdout)
    if html:
        from torchblame.report.html import write_html

        with (
            no_more_readable_than(meta.mode for meta in run.metas),
            progress.shown("writing the page"),
        ):
            write_html(run, html)
        say(f"wrote {html}")
