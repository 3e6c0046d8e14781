"""`report`'s options for the roofline."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from torchblame.cli._options import split_commas
from torchblame.errors import TorchblameError

if TYPE_CHECKING:
    from torchblame.analysis.roofline.peaks import GivenPeak

Command = TypeVar("Command", bound=Callable[..., Any])

_VIEW = click.option(
    "--roofline",
    is_flag=True,
    help="Show the FLOP/s and bytes/s of lines, modules, operators and collectives.",
)
_TFLOPS = click.option(
    "--peak-tflops",
    multiple=True,
    metavar="[DTYPE=]N",
    help="The processor's peak in TFLOP/s, for every dtype or for one. May be repeated.",
)
_BANDWIDTH = click.option(
    "--peak-bandwidth", type=float, metavar="N", help="Its memory's peak, in GB/s."
)


def roofline_options(command: Command) -> Command:
    return _VIEW(_TFLOPS(_BANDWIDTH(command)))


def given_peak(tflops: Iterable[str], gb_per_s: float | None) -> "GivenPeak":
    from torchblame.analysis.roofline.peaks import DTYPES, GivenPeak

    for_all: dict[str, float] = {}
    for_one: dict[str, float] = {}
    for item in split_commas(tflops):
        dtype, _, text = item.rpartition("=")
        try:
            number = float(text)
        except ValueError:
            raise TorchblameError(
                "bad-peak", f"--peak-tflops can't read {item!r}. Write 312, or bfloat16=312."
            ) from None
        if dtype:
            for_one[dtype] = number
        else:
            for_all = dict.fromkeys(DTYPES, number)
    return GivenPeak.checked(for_all | for_one, gb_per_s)
