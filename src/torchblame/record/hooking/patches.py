"""Replaces attributes of torch for a while, leaving no trace in tracebacks or afterwards."""

from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any, Any]] = []

    def replace(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        replacement = make(original)
        setattr(owner, name, replacement)
        self._applied.append((owner, name, original, replacement))

    def undo(self) -> None:
        while self._applied:
            owner, name, original, replacement = self._applied.pop()
            # If something has since wrapped ours, ours stays under it and only passes calls on.
            if getattr(owner, name) is replacement:
                setattr(owner, name, original)


def hide_frame(error: BaseException) -> None:
    """Before a wrapper's bare `raise`: take the wrapper out of the traceback."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next
