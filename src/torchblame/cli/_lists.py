"""Options that may be repeated, or joined with commas."""

from collections.abc import Iterable


def split_commas(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(item.strip() for value in values for item in value.split(","))
