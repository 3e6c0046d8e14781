"""Hides credentials in text that is stored or passed on. Lines and columns stay in place."""

import re
from collections.abc import Iterable, Sequence

from torchblame.masking.code import secrets_in_code
from torchblame.masking.names import Span
from torchblame.masking.prose import secrets_in_arguments, secrets_in_prose

__all__ = ["mask_arguments", "mask_source", "mask_text"]

# A backslash that continues a line stays, so that masked code still parses.
_HIDDEN = re.compile(r"(?!\\\r?\n)[^\r\n]")


def mask_source(text: str) -> str:
    """For Python, whole or broken."""
    return _blank(text, secrets_in_code(text))


def mask_text(text: str) -> str:
    """For anything else: a message, a name, a shell command."""
    return _blank(text, secrets_in_prose(text))


def mask_arguments(words: Sequence[str]) -> list[str]:
    return [
        _blank(word, spans) for word, spans in zip(words, secrets_in_arguments(words), strict=True)
    ]


def _blank(text: str, spans: Iterable[Span]) -> str:
    pieces: list[str] = []
    done = 0
    for start, end, filler in sorted(spans):
        if end > done:
            start = max(start, done)
            pieces += text[done:start], _HIDDEN.sub(filler, text[start:end])
            done = end
    return "".join([*pieces, text[done:]])
