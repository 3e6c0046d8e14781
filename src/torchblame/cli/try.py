"""`torchblame try`"""

import math
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from torchblame.cli.run import ProgramCommand, check_program
from torchblame.errors import TorchblameError, say
from torchblame.record.job import rank_from_environment
from torchblame.record.steps.places import checked_step_at
from torchblame.report.file_kinds import Kind
from torchblame.report.output import no_more_readable_than, write_chunks
from torchblame.report.overwriting import check_file
from torchblame.report.terminal import console
from torchblame.trial import terminal
from torchblame.trial.conduct import Limits, conduct
from torchblame.trial.confine.sandbox import Sandbox
from torchblame.trial.fixes import FIXES
from torchblame.trial.patch import as_patch, patch_root
from torchblame.trial.results import Trial, Trials
from torchblame.trial.runs import Program


def _seconds(_ctx: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise TorchblameError(
            "bad-option", f"{option.opts[0]} {value:g}: give a number of seconds above 0."
        )
    return value


def _step_at(_ctx: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        return text and checked_step_at(text)
    except ValueError as error:
        raise TorchblameError("bad-option", f"--step-at {text}: {error}.") from None


_SECONDS: dict[str, Any] = {"type": float, "metavar": "SECONDS", "callback": _seconds}


@click.command("try", cls=ProgramCommand)
@click.option(
    "--fix",
    "fixes",
    multiple=True,
    type=click.Choice(list(FIXES)),
    metavar="NAME",
    help=f"May be repeated: {', '.join(FIXES)}. [default: those that the findings suggest]",
)
@click.option(
    "--patch",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the fixes that are faster as a diff, for `git apply`.",
)
@click.option("--json", "to_json", is_flag=True, help="Print one JSON object instead of text.")
@click.option("--time-limit", default=300, show_default=True, help="For each fix.", **_SECONDS)
@click.option("--run-time", default=2, show_default=True, help="Timed in each run.", **_SECONDS)
@click.option("--hang-after", help="Give up on a run that makes no step for this long.", **_SECONDS)
@click.option(
    "--step-at",
    metavar="FILE:LINE",
    callback=_step_at,
    help="A step ends each time this line is reached.",
)
@click.option("--allow-network", is_flag=True, help="Let the program download, and upload.")
@click.option(
    "--unconfined", is_flag=True, help="Let it overwrite your files and use the network, each run."
)
@click.pass_context
def command(ctx: click.Context, /, **options: Any) -> None:
    """Measure fixes on short runs of a program, which can't touch your files or the network."""
    words, patch = _command_for(ctx.args), options["patch"]
    if patch:
        named = {part for word in ctx.args for part in (word, word.partition("=")[2])}
        check_file(patch, Kind.PATCH, map(Path, named))
    limits = Limits(options["time_limit"], options["run_time"], options["hang_after"])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with Sandbox(not options["unconfined"], options["allow_network"]) as sandbox:
            program = Program(words, sandbox, options["step_at"])
            result = conduct(program, options["fixes"], limits, _show_progress)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    has_edits = any(change.edits for trial in result.trials for change in trial.changes)
    if options["to_json"]:
        report = result.as_json(str(patch) if patch and has_edits else None)
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")
        sys.stdout.flush()
    else:
        console.show(terminal.sections(result, console.width_of(sys.stdout)), sys.stdout)
    if patch and has_edits:
        _write_patch(result, patch)
    elif patch:
        earlier = " What it holds is from an earlier trial." if os.path.isfile(patch) else ""
        say(f"no faster fix is an edit to your source, so {patch} was not written.{earlier}")


def _command_for(program: list[str]) -> list[str]:
    check_program(program)
    if (rank_from_environment() or (0, 1))[1] > 1:
        raise TorchblameError(
            "try-as-rank",
            "`try` starts the whole job many times, so it can't be one of its ranks. "
            "Write `torchblame try -- torchrun …`, on one machine.",
        )
    if program[0] != "--":
        return [sys.executable, *program]
    if shutil.which(program[1]) is None:
        raise TorchblameError(
            "command-not-found",
            f"cannot run {program[1]}: there is no such program. "
            "To run a Python script, leave out the `--`.",
        )
    return program[1:]


def _show_progress(trial: Trial) -> None:
    say(f"  pair {trial.pairs}: {terminal.change_with_interval(trial)}")


def _write_patch(result: Trials, path: Path) -> None:
    edits = {t.fix: [edit for change in t.changes for edit in change.edits] for t in result.trials}
    every = [edit for own in edits.values() for edit in own]
    # Its lines of context are the source's, and may hold what the source does.
    with no_more_readable_than(os.stat(edit.file).st_mode for edit in every):
        write_chunks([as_patch(every, filter(edits.get, edits), patch_root())], path)
    left = sum(not change.edits for trial in result.trials for change in trial.changes)
    say(f"wrote {path}, for `git apply`." + (f" {left} of the changes are not in it." * bool(left)))
