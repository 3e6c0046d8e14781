"""The one error type that users see, and the form of every message."""

import contextlib
import sys


class TorchblameError(Exception):
    """A problem the user can fix. The message names the cause and the next step."""

    def __init__(self, id: str, message: str) -> None:
        super().__init__(id, message)
        self.id = id
        self.message = message

    def __str__(self) -> str:
        return self.message


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """Write to stderr. A closed or missing stderr must not reach the training program."""
    text = "\n".join(printable(line) for line in message.split("\n"))
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"torchblame: {text}\n")
        sys.stderr.flush()
