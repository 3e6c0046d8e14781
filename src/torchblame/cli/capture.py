"""`torchblame capture`"""

from pathlib import Path

import click

from torchblame.errors import TorchblameError, printable
from torchblame.record.session.capture import request_capture
from torchblame.record.steps.schedule import FIRST_WINDOW_STEPS
from torchblame.store.runs import may_be_running, runs_in


@click.command("capture")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--steps", type=click.IntRange(min=1), default=FIRST_WINDOW_STEPS, show_default=True)
def command(folder: Path, steps: int) -> None:
    """Ask the job that is recording into DIR to record its next steps now."""
    runs = runs_in(folder)
    if not runs:
        raise TorchblameError(
            "not-a-recording",
            f"{folder} holds no recording. Give the job's --out folder, once the job has begun.",
        )
    if not any(may_be_running(meta) for run in runs for meta in run.metas):
        raise TorchblameError(
            "job-ended", f"the job in {folder} has ended. `torchblame report` reads its recording."
        )
    try:
        request_capture(folder, steps)
    except OSError as error:
        raise TorchblameError(
            "out-unwritable",
            f"cannot write the request in {folder}: {error.strerror}. Ask as the job's own user.",
        ) from error
    click.echo(
        f"Asked for {steps} steps. Read them with: torchblame report {printable(str(folder))}"
    )
