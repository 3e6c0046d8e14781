"""Sizes of memory as people, and torch's messages, write them."""

import re

from torchblame.errors import TorchblameError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(b|bytes)", re.IGNORECASE)


def parse_size(text: str) -> int:
    """`24GiB` is in powers of 1,024, and `24GB` in powers of 1,000."""
    size = 0
    if match := _SIZE.fullmatch(text.strip()):
        number, prefix, binary, _ = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
    if not size:
        raise TorchblameError(
            "bad-size",
            f"{text!r} is no amount of memory. Give a number above 0 and a unit from B to GiB, "
            "such as 24GiB or 500MB.",
        )
    return size
