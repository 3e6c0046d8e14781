"""Credentials in Python source.

It is read with patterns rather than parsed: the file may be for another Python, or half written,
and this runs in the training process.
"""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchblame.masking.names import Holds, Name, Span, credential_names, is_secret
from torchblame.masking.prose import known_shapes, named_values

_STRING = "|".join(
    [
        *(rf"{q * 3}(?:[^\\{q}]++|\\.|{q}(?!{q * 2}))*+(?:{q * 3})?" for q in "\"'"),
        *(rf"{q}(?:[^\\{q}\n]++|\\.)*+{q}?" for q in "\"'"),
    ]
)
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|#[^\n]*", re.DOTALL)
_TOKEN = re.compile(
    rf"(?P<prefix>[rRbBfFuU]{{0,2}})(?P<string>{_STRING})|(?P<skip>#[^\n]*|\\\n|[ \t\r]+)|\w+|.",
    re.DOTALL,
)
_MOST_TOKENS = 100  # of one value

_BINDS = re.compile(r"[ \t]*(?::[\w .|\[\]]{1,80}=|[:=!]?=)")
_BINDS_QUOTED = re.compile(r"\s*(?:\][ \t]*=?=|:)")
_THEN_VALUE = re.compile(r"\s*,\s*(?:default\s*=\s*)?(?=[rbfu]?[\"'](?!-))")
_THEN_DEFAULT = re.compile(rf"(?>{_STRING}|[^()\"']|\([^()]*\)){{0,400}}?\bdefault\s*=", re.DOTALL)
_LOOKUPS = ("get", "getenv", "pop", "putenv", "set", "setdefault", "setenv")
_TAKES_NAME_AND_VALUE = re.compile(rf"\b(?:{'|'.join(_LOOKUPS)})\(\s*\Z")
_IN_ENVIRONMENT = re.compile(r"\b(?:environ(?:\[|\.\w+\()|(?:get|put|set)env\()\s*\Z")
_LITERAL_PART = re.compile(r"\{[^{}]*\}|([^{}]+)")


class _Literal(NamedTuple):
    """A string or a comment. `start` and `end` leave the quotes out."""

    outer_start: int
    start: int
    end: int
    outer_end: int


def _literal(token: str, start: int) -> _Literal:
    end = start + len(token)
    quote = token[:3] if token[:3] in ('"""', "'''") else token[0]
    closed = quote != "#" and len(token) >= 2 * len(quote) and token.endswith(quote)
    return _Literal(start, start + len(quote), end - len(quote) * closed, end)


def secrets_in_code(text: str) -> Iterator[Span]:
    yield from known_shapes(text)
    names = list(credential_names(text, 0, len(text)))
    if not names:
        return
    literals = [_literal(found[0], found.start()) for found in _STRING_OR_COMMENT.finditer(text)]
    searched = set()
    for name in names:
        index = bisect.bisect(literals, (name.start + 1,)) - 1
        if index < 0 or name.start >= literals[index].outer_end:
            if binds := _BINDS.match(text, name.end):
                yield from _value(text, binds.end(), name.holds)
        elif (name.start, name.end) == literals[index][1:3]:
            yield from _after_quoted_name(text, name, literals[index])
        elif index not in searched:
            searched.add(index)
            yield from named_values(text, literals[index].start, literals[index].end)


def _after_quoted_name(text: str, name: Name, quoted: _Literal) -> Iterator[Span]:
    """A dictionary's key, an environment variable or a flag."""
    before = text[max(0, quoted.outer_start - 80) : quoted.outer_start]
    holds = Holds.SECRET if _IN_ENVIRONMENT.search(before) else name.holds
    is_flag = text[name.start] == "-"
    match = _BINDS_QUOTED.match(text, quoted.outer_end)
    if not match and (is_flag or _TAKES_NAME_AND_VALUE.search(before)):
        match = _THEN_VALUE.match(text, quoted.outer_end)
    if not match and is_flag:
        match = _THEN_DEFAULT.match(text, quoted.outer_end)
    if match:
        yield from _value(text, match.end(), holds, inside_brackets=match[0][-1] != "=")


def _value(text: str, start: int, holds: Holds, inside_brackets: bool = False) -> Iterator[Span]:
    """The literals of the expression at `start`.

    An argument or a subscript, as in `config["api_key"]`, is hidden only if it looks random.
    """
    is_argument: list[bool] = []  # for each open bracket
    previous = callee = ""
    for token in itertools.islice(_TOKEN.finditer(text, start), _MOST_TOKENS):
        word = token[0]
        if token["skip"] or (word == "\n" and (is_argument or (inside_brackets and not previous))):
            continue
        if token["string"]:
            is_operand = any(is_argument) or previous in ("=", "in", "if")
            yield from _string(text, token, Holds.KEY if is_operand else holds)
        elif word.isdecimal() and len(word) > 3 and not previous and holds is Holds.SECRET:
            yield Span(*token.span(), filler="0")
        elif word in "([{":
            callee = previous
            follows_value = previous[-1:].isalnum() or previous in (")", "]")
            is_argument.append(word == "{" or (follows_value and previous not in ("or", "else")))
        elif not is_argument and word in ")]},;:\n":
            return
        elif word in ")]}":
            is_argument.pop()
        elif word == "," and callee in _LOOKUPS:
            is_argument[-1] = False  # what follows is the default
        previous = word


def _string(text: str, token: re.Match[str], holds: Holds) -> Iterator[Span]:
    _, start, end, _ = _literal(token["string"], token.start("string"))
    if "f" not in token["prefix"].lower():
        if is_secret(text[start:end], holds):
            yield Span(start, end)
        return
    # What stands between an f-string's fields is mostly glue.
    parts = [part for part in _LITERAL_PART.finditer(text, start, end) if part[1]]
    for part in parts:
        if is_secret(part[1], holds if part.span() == (start, end) else Holds.KEY):
            yield Span(*part.span())
