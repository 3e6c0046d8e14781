"""`torchblame demo`"""

from pathlib import Path

import click

from torchblame.cli import run
from torchblame.errors import say

_SCRIPT = Path(__file__).parent.parent / "demo" / "train.py"


@click.command("demo")
@click.option("--out", metavar="DIR", help="Where to record. [default: new, in torchblame-runs/]")
@click.option("--html", metavar="FILE", help="Write the HTML report too.")
def command(out: str | None, html: str | None) -> None:
    """Profile a small bundled training program, offline."""
    options = [f"--{name}={value}" for name, value in (("out", out), ("html", html)) if value]
    say(f"profiling {_SCRIPT}")
    run.command.main([*options, str(_SCRIPT)], prog_name="torchblame run", standalone_mode=False)
