"""Credentials in text that is not code: strings, comments, messages and command lines."""

import re
from collections.abc import Iterator, Sequence

from torchblame.masking.names import Holds, Span, credential_names, is_secret, what_it_holds

# In each, the first group is what to hide. Each begins with plain text, which is quick to find.
_SHAPES = tuple(
    map(
        re.compile,
        (
            r"://(?!git@)([^\s/?#'\"{}]{1,1000})@[\w.\[{-]",
            r"://[^\s/:'\"]{1,200}:(?!\d+/)([^\s'\"{}@]{1,200})@[\w.\[{-]",  # a slash in a password
            r"hf_(?<!\whf_)([A-Za-z0-9]{20,})",
            r"sk[-_](?<!\wsk[-_])(?=[\w-]{0,80}[A-Z\d])([\w-]{20,})",
            r"gh[pousr]_([A-Za-z0-9]{20,})",
            r"github_pat_(\w{20,})",
            r"glpat-([\w-]{20,})",
            r"xox[a-z]-([\w-]{10,})",
            r"A[KS]IA([A-Z0-9]{16})\b",
            r"AIza([\w-]{30,})",
            r"ya29\.([\w-]{20,})",
            r"gsk_([A-Za-z0-9]{30,})",
            r"npm_([A-Za-z0-9]{30,})",
            r"pypi-(Ag[\w-]{30,})",
            r"dapi([a-f0-9]{32})",
            r"wandb_v1_(\w{30,})",
            r"eyJ(?<![\w-]eyJ)([\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)",
            r"Bearer +(?=[\w.~+/-]{0,80}[A-Z\d])([\w.~+/-]{8,}=*)",
            r"hooks\.slack\.com/\w+/([\w/]{20,})",
            r"api/webhooks/\d+/([\w-]{20,})",
            r"(?:sig|Signature)=([\w%+/=-]{20,})",
            r"PRIVATE KEY-----((?:[\w+/=\s]|\\[nr])+)",
        ),
    )
)
_QUOTED_OR_BARE = r"""(?:\\?"([^"\\\n]*)|\\?'([^'\\\n]*)|([^\s"'\\&;]{1,4096}))"""
_AFTER_FLAG = re.compile(rf"(?:=|[ \t]+(?!-)){_QUOTED_OR_BARE}")
_AFTER_NAME = re.compile(
    rf"""(?:\\?["']\]?)?[ \t]*(?:==?|:(?!:))[ \t]*(?:(?:Bearer|Basic|Token) )?{_QUOTED_OR_BARE}"""
)
_PLACEHOLDER = re.compile(r"\$\{?[A-Z_]+\}?$|\$\(|\{.*\}|%[s(]|<\w.*>$")
_SETTING = re.compile(r"\+*([\w.-]+)=")  # Hydra's too: `+logger.api_key=`


def known_shapes(text: str) -> Iterator[Span]:
    """Logins in URLs, and the tokens of well-known services."""
    for shape in _SHAPES:
        for match in shape.finditer(text):
            yield Span(*match.span(1))


def named_values(text: str, start: int, end: int) -> Iterator[Span]:
    """`--token abc`, `API_KEY=abc`, `"password": "abc"`."""
    for name in credential_names(text, start, end):
        is_flag = text.startswith("-", name.start)
        match = (_AFTER_FLAG if is_flag else _AFTER_NAME).match(text, name.end, end)
        if not match or not (group := match.lastindex) or _PLACEHOLDER.match(match[group]):
            continue
        holds = name.holds
        if group == 3 and holds is Holds.TOKEN and not is_flag and text[name.end] != "=":
            holds = Holds.KEY  # a sentence: "token: the one to pad with"
        if is_secret(match[group], holds):
            yield Span(*match.span(group))


def secrets_in_prose(text: str) -> list[Span]:
    return [*known_shapes(text), *named_values(text, 0, len(text))]


def secrets_in_arguments(words: Sequence[str]) -> Iterator[list[Span]]:
    """For each word. The shell has split them, so a value may hold spaces and quotes."""
    for before, word in zip(["", *words], words, strict=False):
        spans = secrets_in_prose(word)
        follows_flag = before.startswith("-") and "=" not in before and not word.startswith("--")
        named = [(before, 0)] if follows_flag else []
        if setting := _SETTING.match(word):
            named.append((setting[1], setting.end()))
        for name, start in named:
            if (holds := what_it_holds(name)) and is_secret(word[start:], holds):
                spans.append(Span(start, len(word)))
        yield spans
