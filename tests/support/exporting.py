"""Runs `torchblame export` in this process, which spares each test the start-up."""

from torchblame.cli.export import command


def export(source, form, target, *options):
    arguments = [source, "--format", form, "--out", target, *options]
    command([str(argument) for argument in arguments], standalone_mode=False)
    return target
