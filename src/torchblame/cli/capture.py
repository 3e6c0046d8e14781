"""`torchblame capture`"""

import time
from pathlib import Path

import click

from torchblame.errors import TorchblameError, printable
from torchblame.record.session.capture import request_capture
from torchblame.record.steps.schedule import FIRST_WINDOW_STEPS
from torchblame.store.runs import RunGroup, may_be_running, runs_in

_LONGEST_SILENCE_NS = 30 * 10**9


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
    if not any(map(_is_live, runs)):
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


def _is_live(run: RunGroup) -> bool:
    if any(map(may_be_running, run.metas)):
        return True
    # In a container, it may have this host's name and pids of its own.
    just_wrote = time.time_ns() - run.end_ns < _LONGEST_SILENCE_NS
    return just_wrote and not all(meta.complete for meta in run.metas)
