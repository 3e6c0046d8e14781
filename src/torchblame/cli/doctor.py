"""`torchblame doctor`"""

import platform

import click

from torchblame._version import __version__
from torchblame.errors import TorchblameError, printable


@click.command("doctor")
def command() -> None:
    """Say which recorder will be used, and build the native one if need be."""
    try:
        import torch
    except ImportError as error:
        raise TorchblameError(
            "torch-missing", f"torch cannot be imported ({error}). Install torch 2.4 or later."
        ) from error
    from torchblame.record.observers.native.compiler import NativeUnavailable
    from torchblame.record.observers.native.library import choose_libraries, load_core

    click.echo(f"torchblame {__version__}")
    click.echo(f"Python     {platform.python_version()} on {platform.system()}")
    click.echo(f"torch      {torch.__version__}")
    try:
        load_core()
    except NativeUnavailable as problem:
        click.echo("recorder   portable")
        click.echo(f"why        {printable(problem.message)}")
        for line in problem.details.splitlines()[:60]:
            click.echo(f"  {printable(line)}")
    else:
        click.echo("recorder   native")
        for library in choose_libraries().values():
            click.echo(f"library    {printable(str(library))}")
