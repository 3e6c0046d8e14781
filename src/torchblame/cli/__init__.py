"""The command line: one module a verb, imported only when it is used."""

import importlib
import os
import sys

import click

from torchblame._version import __version__
from torchblame.cli._tuning import prepare_to_read
from torchblame.errors import TorchblameError, say

_QUESTIONS = {
    "Why is it slow, or out of memory?": ("run", "report", "try"),
    "What batch size fits?": ("plan",),
    "What is it doing now, and has it hung?": ("watch", "capture"),
    "Did a change make it worse?": ("diff",),
    "How do I see it in another tool?": ("export",),
    "Does torchblame work here?": ("demo", "doctor"),
}
VERBS = tuple(verb for verbs in _QUESTIONS.values() for verb in verbs)


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in VERBS:
            return None
        command: click.Command = importlib.import_module(f"torchblame.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        indent = max(map(len, VERBS))
        for question, verbs in _QUESTIONS.items():
            formatter.write(f"\n{question}\n")
            commands = filter(None, (self.get_command(ctx, verb) for verb in verbs))
            rows = [(f"{c.name:<{indent}}", c.get_short_help_str(100)) for c in commands]
            with formatter.indentation():
                formatter.write_dl(rows)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="torchblame")
def _torchblame() -> None:
    """git blame for PyTorch training time and memory."""


def main() -> None:
    if sys.argv[1:2] in (["report"], ["watch"], ["diff"], ["plan"], ["export"]):
        prepare_to_read()
    try:
        _torchblame(prog_name="torchblame")
    except TorchblameError as error:
        say(f"error [{error.id}]: {error.message}")
        sys.exit(2)
    except BrokenPipeError:
        # The reader (`| head`) has left; without this, Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
