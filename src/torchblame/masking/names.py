"""Which names hold a credential, and which values are too ordinary to be one."""

import functools
import re
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int
    filler: str = "*"


class Holds(Enum):
    """`key` and `token` are everyday words in training code, so their values decide."""

    SECRET = "secret"  # `password`, `api_key`
    TOKEN = "token"  # a credential, unless it is a tokenizer's
    KEY = "key"  # a dictionary's, unless it looks random


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRET = _words(
    "password passwords passwd pwd pass passphrase secret secrets credential credentials "
    "authorization auth apikey apitoken accesskey accesstoken authtoken secretkey privatekey"
)
_OF_A_SERVICE = _words(
    "api access account admin app auth aws azure bearer bot client comet deploy encryption gh "
    "github gitlab hf hub huggingface kaggle license licence login master mlflow neptune oauth "
    "openai private refresh secret service session signing slack ssh storage subscription wandb"
)
_OF_A_TOKENIZER = _words(
    "audio begin blank bos class cls decoder delimiter end eod eos eot first image img last mask "
    "max min new next num pad padding per placeholder prev sep separator sos special start stop "
    "unk unknown video"
)
# After the credential's word, these make the name one about it.
_ABOUT = _words(
    "arg count dim dir embedding env field file filename fn format header id ids idx index len "
    "length method mode name names path prefix prompt scheme size type url var"
)
_HAS_A_PASSWORD = _words("db database admin ftp mail mysql pg proxy redis smtp sql ssh user")

_STEM = re.compile("key|token|secret|pass|pwd|credential|auth")
_NAME_START = re.compile(r"[\w-]{0,80}\Z")
_NAME_END = re.compile(r"[\w-]{0,80}")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")

_PIECE = re.compile(r"[^\W_]+")
_PLAIN_PIECE = re.compile(
    r"\d{1,4}|(?:[a-z]{1,18}|[A-Z]{1,18}|[a-z]{0,14}(?:[A-Z]{1,4}[a-z]{2,14}){1,5})\d{0,2}[a-z]?"
)
_MARKER = re.compile(r"\s*(?:<.*>|\[.*\]|.{0,3}|-?\d{1,6}(?:\.\d+)?)\s*", re.DOTALL)
_SWITCHES = _words("true false none null")


class Name(NamedTuple):
    start: int
    end: int
    holds: Holds


def credential_names(text: str, start: int, end: int) -> Iterator[Name]:
    """Identifiers and flags, each with its dashes."""
    part = text[start:end]
    # `lower` can change the length of other text.
    lowered = part.lower() if part.isascii() else part.translate(_ASCII_LOWER)
    done = 0
    for stem in _STEM.finditer(lowered):
        if stem.start() >= done:
            before = _NAME_START.search(part, max(done, stem.start() - 80), stem.start())
            after = _NAME_END.match(part, stem.end())
            assert before
            assert after
            done = after.end()
            if holds := what_it_holds(part[before.start() : done]):
                yield Name(start + before.start(), start + done, holds)


@functools.lru_cache(4096)
def what_it_holds(name: str) -> Holds | None:
    words = [word.lower() for word in _WORD.findall(name)]
    for index in reversed(range(len(words))):
        word, before, is_last = words[index], set(words[:index]), index == len(words) - 1
        if word in _ABOUT:
            return None
        if word == "pass" and not (before & _HAS_A_PASSWORD or name in ("PASS", "--pass")):
            continue  # a forward pass, a compiler's pass
        if word in _SECRET or word.endswith(("password", "secret", "apikey")):
            return Holds.SECRET
        if word in ("key", "keys", "token", "tokens") and before & _OF_A_SERVICE:
            return Holds.SECRET
        if word == "token" and not before & _OF_A_TOKENIZER:
            return Holds.TOKEN if is_last else Holds.KEY
        if word == "key":
            return Holds.SECRET if name == "--key" else Holds.KEY
    return None


def is_secret(value: str, holds: Holds) -> bool:
    if not value.strip() or value.lower() in _SWITCHES:
        return False
    if holds is Holds.KEY:
        return looks_random(value)
    return holds is Holds.SECRET or not _MARKER.fullmatch(value)


def looks_random(value: str) -> bool:
    """As opposed to a name, a path or a sentence: `encoder.layer1.weight`, `val/top5`."""
    pieces = _PIECE.findall(value)
    return len(value) >= 8 and not all(
        not piece.isascii() or (len(piece) < 80 and _PLAIN_PIECE.fullmatch(piece))
        for piece in pieces
    )
