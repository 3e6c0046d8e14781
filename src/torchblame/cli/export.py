"""`torchblame export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchblame import progress
from torchblame.cli._options import run_option, say_which_run, split_commas
from torchblame.cli._tuning import uncollected
from torchblame.errors import TorchblameError, say
from torchblame.report import overwriting
from torchblame.report.file_kinds import Kind
from torchblame.report.output import no_more_readable_than

if TYPE_CHECKING:
    from torchblame.analysis.model.run import Run
    from torchblame.analysis.model.stages import Options

_FORMATS = ("perfetto", "speedscope", "folded", "tensorboard", "parquet")
_TRACES = ("perfetto", "tensorboard")
_FILE_KINDS = {"speedscope": Kind.SPEEDSCOPE, "folded": Kind.FOLDED}


@click.command("export")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option("--format", "form", type=click.Choice(_FORMATS), required=True, help="What to write.")
@click.option(
    "--out",
    type=click.Path(path_type=Path, readable=False),
    required=True,
    metavar="TARGET",
    help="A file, gzipped if it ends in .gz; a folder for tensorboard and parquet.",
)
@click.option(
    "--include", multiple=True, metavar="PKG", help="Blame this package's lines as your own."
)
@run_option
@click.option("--rank", type=int, metavar="N", help="Export this rank alone.")
@click.option(
    "--stage",
    metavar="NAME",
    help="train (the default), validate, or another that the recording has.",
)
@click.option("--device", is_flag=True, help="For folded: count device time, not host time.")
@click.option("--process", hidden=True)
@click.option("--between", type=(int, int), hidden=True)
def command(
    paths: tuple[Path, ...],
    form: str,
    out: Path,
    include: tuple[str, ...],
    run_number: int | None,
    rank: int | None,
    stage: str | None,
    device: bool,
    process: str | None,
    between: tuple[int, int] | None,
) -> None:
    """Write a recording, or torch.profiler traces, for another tool.

    With no PATH, it is the newest recording in torchblame-runs.
    """
    if device and form != "folded":
        raise click.UsageError("--device is for --format folded; the others hold both.")
    if between and not (process and form in _TRACES):
        raise click.UsageError("--between needs --process, and perfetto or tensorboard.")
    # Imported here, so that `--help` needn't wait for Polars.
    with uncollected():
        from torchblame.analysis.model.stages import Options
        from torchblame.reading.loading import read_run

    _check_target(form, out, list(paths))
    packages = split_commas(include)
    options = Options(packages, stage)
    if process and between:
        _write_window(paths, options, process, between, form, out)
        return
    run = read_run(paths, options, rank, "process", process=process, run=run_number)
    say_which_run(run)
    if device and run.device is None:
        raise TorchblameError("no-device-time", "there are no kernels here. Leave out --device.")
    with no_more_readable_than(meta.mode for meta in run.metas), progress.shown("exporting"):
        _write(run, form, out, device)
    if not run.summary.recorded_ms:
        say("warning [no-recorded-step]: no step was recorded, so there are no events to export.")
    elif not run.complete:
        say("warning [incomplete]: the input is cut short; this covers what it holds.")
    if not process:
        say(f"wrote {out}")


def _check_target(form: str, out: Path, inputs: list[Path]) -> None:
    if form == "parquet":
        from torchblame.report.exports.parquet import COLUMNS

        overwriting.check_tables(out, COLUMNS, inputs)
    elif form == "tensorboard" and not out.name.removesuffix(".gz").endswith(".pt.trace.json"):
        overwriting.check_trace_folder(out, inputs)
    else:
        overwriting.check_file(out, _FILE_KINDS.get(form, Kind.TRACE), inputs)


def _write(run: Run, form: str, out: Path, device: bool) -> None:
    from functools import partial

    from torchblame.analysis.time.timeline import clock_offset_ns
    from torchblame.report.exports import chrome, flames, parquet

    if form in _TRACES:
        write = chrome.write_perfetto if form == "perfetto" else chrome.write_tensorboard
        write(run.processes(), run.metas, partial(clock_offset_ns, run), out)
    elif form == "speedscope":
        flames.write_speedscope(run, out)
    elif form == "folded":
        flames.write_folded(run, out, device)
    else:
        parquet.write_parquet(run, out)


def _write_window(
    paths: tuple[Path, ...],
    options: Options,
    process: str,
    times: tuple[int, int],
    form: str,
    out: Path,
) -> None:
    """For `export_chrome_trace`. Training waits for it, so the other windows aren't analysed."""
    from torchblame.analysis.link.linker import link
    from torchblame.analysis.link.window import between
    from torchblame.reading.loading import read_family
    from torchblame.report.exports import chrome

    family = [between(member, *times) for member in read_family(paths, process)]
    family[0].meta.complete = True  # it has written all of this window
    write = chrome.write_perfetto if form == "perfetto" else chrome.write_tensorboard
    linked = (link(member, options) for member in family)
    metas = [member.meta for member in family]
    with no_more_readable_than(meta.mode for meta in metas):
        write(linked, metas, lambda meta: meta.epoch_offset_ns, out)
