"""`torchblame run`"""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from torchblame.errors import TorchblameError
from torchblame.record.launch import launcher
from torchblame.record.settings import DEFAULT_MAX_BYTES, RECORDERS, Settings
from torchblame.record.steps.places import checked_phase, checked_step_at
from torchblame.record.steps.schedule import parse_schedule
from torchblame.store.layout import unique_name

_SIZE_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9}


class ProgramCommand(click.Command):
    """Everything from the script, `-m` or `--` on is the program's, whatever it looks like."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            for name in option.opts
        }
        index = 0
        while index < len(args) and _is_our_option(args[index]):
            index += 2 if args[index] in takes_value else 1
        super().parse_args(ctx, args[:index])
        ctx.args = args[index:]
        return ctx.args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "SCRIPT [ARGS]... | -m MODULE [ARGS]... | -- COMMAND..."]


def _is_our_option(word: str) -> bool:
    return word.startswith("-") and word not in ("-", "--") and not word.startswith("-m")


def _parsed_by(parse: Callable[[str], Any], example: str) -> Callable[..., Any]:
    def callback(ctx: click.Context, option: click.Parameter, text: Any) -> Any:
        if isinstance(text, tuple):
            return [callback(ctx, option, one) for one in text] or None
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise TorchblameError(
                "bad-option", f"{option.opts[0]} {text}: {error}. Write it like {example}"
            ) from None

    return callback


def _parse_ranks(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise ValueError("ranks are whole numbers from 0")
    return [int(word) for word in words]


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]B)", text.upper())
    if not match:
        raise ValueError("a size is a number with KB, MB or GB")
    return int(float(match[1]) * _SIZE_UNITS[match[2]])


@click.command("run", cls=ProgramCommand)
@click.option("--out", metavar="DIR", help="Where to record. [default: new, in torchblame-runs/]")
@click.option(
    "--schedule",
    metavar="SPEC",
    callback=_parsed_by(parse_schedule, "wait=2,warmup=2,active=6,repeat=1"),
    help="The steps to record: wait=2,warmup=2,active=6,repeat=1[,skip_first=N].",
)
@click.option("--all-steps", is_flag=True, help="Record every step.")
@click.option(
    "--recorder",
    type=click.Choice(RECORDERS),
    default="auto",
    envvar="TORCHBLAME_RECORDER",
    help="auto: native where it can be built, else portable.",
)
@click.option("--shapes", is_flag=True, help="Input shapes in every window, not only the first.")
@click.option("--no-stacks", is_flag=True, help="Operators and phases only: no lines or modules.")
@click.option("--no-memory", is_flag=True, help="Do not follow memory.")
@click.option("--no-device", is_flag=True, help="Do not collect GPU activity.")
@click.option("--nvtx", is_flag=True, help="Emit NVTX ranges, for Nsight.")
@click.option(
    "--compile-lines", is_flag=True, help="Blame lines inside torch.compile regions. Recompiles."
)
@click.option(
    "--ranks", metavar="LIST", callback=_parsed_by(_parse_ranks, "0,3"), help="Record only these."
)
@click.option(
    "--max-size",
    metavar="SIZE",
    callback=_parsed_by(_parse_size, "500MB"),
    help=f"Thin the windows past this size a rank. [default: {DEFAULT_MAX_BYTES // 10**6}MB]",
)
@click.option(
    "--step-at",
    metavar="FILE:LINE",
    callback=_parsed_by(checked_step_at, "train.py:42"),
    help="A step ends each time this line is reached.",
)
@click.option(
    "--phase",
    multiple=True,
    metavar="NAME=FILE:FUNCTION",
    callback=_parsed_by(checked_phase, "data=train.py:get_batch"),
    help="Count this function as data, forward, backward, optimizer or other.",
)
@click.option(
    "--stop-after", type=click.IntRange(min=1), metavar="N", help="End the program after N steps."
)
@click.option("--html", metavar="FILE", help="Write the HTML report too.")
@click.pass_context
def command(ctx: click.Context, /, **options: Any) -> None:
    """Run a program unchanged, record it, and print the summary on stderr."""
    program = ctx.args
    check_program(program)
    if options["schedule"] and options["all_steps"]:
        raise TorchblameError(
            "bad-option", "--schedule and --all-steps conflict. Give one of them."
        )
    if options["stop_after"] and options["ranks"]:
        raise TorchblameError(
            "bad-option",
            "--stop-after and --ranks conflict: ranks that aren't recorded would go on. "
            "Give one of them.",
        )
    out, launch = launcher.choose_place(options["out"])
    if options["html"]:
        _check_page(Path(options["html"]), out, program)
    launcher.check_writable(out)
    settings = Settings(
        out=out,
        run_id=launch,
        series=unique_name(),
        launched_ns=time.time_ns(),
        schedule="all" if options["all_steps"] else str(options["schedule"] or "default"),
        nvtx=options["nvtx"],
        **what_to_record(options),
        ranks=options["ranks"],
        max_bytes=options["max_size"] or DEFAULT_MAX_BYTES,
        step_at=options["step_at"],
        phases=options["phase"],
        stop_after=options["stop_after"],
        html=options["html"] and os.path.abspath(options["html"]),
    )
    if program[0] == "--":
        launcher.become_command(program[1:], settings)
    launcher.become_python(program, settings)


def what_to_record(options: dict[str, Any]) -> dict[str, Any]:
    """The flags that `Settings` and `profile` take under the same names."""
    return {
        "recorder": options["recorder"],
        "stacks": not options["no_stacks"],
        "shapes": options["shapes"],
        "memory": not options["no_memory"],
        "device": not options["no_device"],
        "compile_lines": options["compile_lines"],
    }


def _check_page(page: Path, out: str, program: list[str]) -> None:
    from torchblame.report.file_kinds import Kind
    from torchblame.report.output import cannot_write
    from torchblame.report.overwriting import check_file

    if Path(out).is_relative_to(os.path.abspath(page)):
        raise cannot_write(page, "the recording goes there")
    # Any word may name a file that the program reads, also after `--flag=`.
    words = {part for word in program for part in (word, word.partition("=")[2])}
    check_file(page, Kind.PAGE, map(Path, words))


def check_program(program: list[str]) -> None:
    if program in ([], ["-m"], ["--"]):
        raise TorchblameError(
            "no-program",
            "nothing to run. Give a script (torchblame run train.py), -m MODULE, or -- COMMAND.",
        )
    if not program[0].startswith("-") and not os.path.exists(program[0]):
        raise TorchblameError(
            "script-not-found",
            f"there is no script {program[0]}. Check the path, or for a command write "
            f"`torchblame run -- {program[0]} …`.",
        )
