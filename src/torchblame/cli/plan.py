"""`torchblame plan`."""

import json
import sys
from pathlib import Path

import click

from torchblame.cli._options import run_option, say_which_run, split_commas
from torchblame.cli._tuning import uncollected
from torchblame.errors import TorchblameError


def _batch_sizes(given: tuple[str, ...]) -> list[int]:
    try:
        return [int(size) for size in split_commas(given)]
    except ValueError:
        raise TorchblameError(
            "bad-option", f"--recorded-batch takes whole numbers, and not {','.join(given)!r}."
        ) from None


@click.command("plan")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[RECORDING]...")
@click.option("--batch", type=int, metavar="N", help="The peak at this batch size.")
@click.option(
    "--checkpoint",
    multiple=True,
    metavar="MODULES",
    help="The peak with these checkpointed: a path, a pattern such as 'blocks.*', or a class.",
)
@click.option(
    "--memory",
    metavar="SIZE",
    help="The largest batch that fits in this much, such as 24GiB. With --batch, what to "
    "checkpoint so that it fits.",
)
@click.option(
    "--recorded-batch",
    multiple=True,
    metavar="N",
    help="The batch size that was recorded, if it is read wrongly. For two recordings: N,M.",
)
@click.option("--json", "to_json", is_flag=True, help="Print one JSON object instead of tables.")
@run_option
@click.option("--rank", type=int, metavar="N", help="Plan for this rank.  [default: the fullest]")
@click.option("--stage", metavar="NAME", help="train (the default), validate, or another.")
def command(
    paths: tuple[Path, ...],
    batch: int | None,
    checkpoint: tuple[str, ...],
    memory: str | None,
    recorded_batch: tuple[str, ...],
    to_json: bool,
    run_number: int | None,
    rank: int | None,
    stage: str | None,
) -> None:
    """Say what batch size fits, and what to checkpoint, with no rerun.

    One recording is enough; with none given, it is the newest. A second, at another batch size,
    settles what grows with the batch.
    """
    # Imported here, so that `--help` needn't wait for Polars.
    with uncollected():
        from torchblame.analysis.model.stages import Options
        from torchblame.analysis.plan.planner import make_plan
        from torchblame.analysis.plan.sizes import parse_size
        from torchblame.reading.finding import newest
        from torchblame.reading.loading import read_run

    memory_bytes = None if memory is None else parse_size(memory)  # before the slow reading
    sizes = _batch_sizes(recorded_batch)
    options = Options(stage=stage)
    runs = [read_run([path], options, rank, run=run_number) for path in paths or [newest()]]
    for run in runs:
        say_which_run(run)
    plan = make_plan(runs, batch, split_commas(checkpoint), memory_bytes, sizes)
    if to_json:
        click.echo(json.dumps(plan.as_json()))
    else:
        from torchblame.report.terminal import console
        from torchblame.report.terminal.plan import sections

        console.show(sections(plan, console.width_of(sys.stdout)), sys.stdout)
