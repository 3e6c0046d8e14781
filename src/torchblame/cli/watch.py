"""`torchblame watch`."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchblame.cli._options import run_option

if TYPE_CHECKING:
    from torchblame.analysis.glance import Moment
    from torchblame.reading.live import Follower

_LOOK_S = 1.0
_LOG_EVERY_S = 10.0
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"  # a second screen, with no cursor


@click.command("watch")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@run_option
@click.option("--once", is_flag=True, help="Print one screen and leave.")
@click.option("--stall-of", hidden=True)
def command(folder: Path | None, run_number: int | None, once: bool, stall_of: str | None) -> None:
    """Show a running job's pace, budget, memory, ranks and stalls, until it ends.

    With no DIR, it is the newest recording in torchblame-runs. In a pipe, it prints a line every
    10 seconds, and a screen when the job stalls or ends.
    """
    # Imported here, so that `--help` needn't wait for Polars.
    from torchblame.reading.finding import newest
    from torchblame.reading.live import Follower

    folder = folder or newest()
    if stall_of:
        _tell_the_job(folder, stall_of)
        return
    follower = Follower(folder, run_number)
    moment = follower.look()
    if moment.running and not once:
        interactive = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        moments = _until_the_end(follower, moment)
        moment = _redraw(moments, moment) if interactive else _log(moments, moment)
    _show(moment)


def _until_the_end(follower: "Follower", moment: "Moment") -> Iterator["Moment"]:
    with contextlib.suppress(KeyboardInterrupt):
        yield moment
        while moment.running:
            time.sleep(_LOOK_S)
            moment = follower.look()
            yield moment


def _show(moment: "Moment") -> None:
    from torchblame.report.terminal import console, watch

    console.show(watch.sections(moment, console.width_of(sys.stdout)), sys.stdout)


def _redraw(moments: Iterator["Moment"], last: "Moment") -> "Moment":
    from torchblame.report.terminal import watch

    sys.stdout.write(_ENTER)
    try:
        for last in moments:
            watch.draw(last, sys.stdout)
    finally:
        sys.stdout.write(_LEAVE)
    return last


def _log(moments: Iterator["Moment"], last: "Moment") -> "Moment":
    from torchblame.report.terminal import console, watch

    due_s, stalled = 0.0, False
    for last in moments:
        if not last.running:
            break
        changed, stalled = stalled != bool(last.stall), bool(last.stall)
        if changed and stalled:
            _show(last)
        elif changed or time.monotonic() >= due_s:
            console.show([[watch.log_line(last, time.strftime("%H:%M:%S"))]], sys.stdout)
            due_s = time.monotonic() + _LOG_EVERY_S
    return last


def _tell_the_job(folder: Path, process: str) -> None:
    """For `record/stall_notice.py`: a name for the stall, then its sentences."""
    from torchblame.analysis.stalls.wording import details, headline
    from torchblame.reading.live import stall_of

    stall, processes = stall_of(folder, process)
    if stall:
        steps = max(live.beat.steps for live in processes if live.beat)
        words = " ".join([headline(stall), *details(stall)])
        click.echo(f"{Path(processes[0].meta.id).name}-{steps}\n{words}")
