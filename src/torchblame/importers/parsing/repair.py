"""Salvages what is not valid JSON. Kineto pastes names and arguments into its output unescaped."""

import contextlib
import json
import re
from typing import Any

import msgspec

from torchblame.importers.parsing.events import (
    ABSENT,
    UNDECODABLE,
    Args,
    Event,
    Header,
    decode_header,
)

EVENT_KEY = rb'"(?:ph|cat|name|pid|tid|ts|dur|args|id|s|bp)"\s*+:'

_NAME_START = re.compile(rb'"name"\s*+:\s*+"')
_BEFORE_EVENT_KEY = re.compile(rb'"\s*+,\s*+' + EVENT_KEY)
_BEFORE_ANY_KEY = re.compile(rb'"\s*+(?:,\s*+"[^"]{1,60}+"\s*+:|\})')
_STACK_START = re.compile(rb'"Call stack"\s*+:\s*+"')
_PAIR = re.compile(
    rb'"([A-Za-z ]{1,20}+)"\s*+:\s*+("[^"]*+"|[-+.\w]++|\[(?:[][\d,\s.+-]|"[\d.]++")*+)'
)
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"')

_EVENT_FIELDS = {b"ph": str, b"cat": str, b"pid": int | str, b"tid": int | str, b"dur": float}
_FIELDS = {kind: msgspec.structs.fields(kind) for kind in (Event, Args)}
_ARG_FIELDS = {field.encode_name.encode(): field for field in _FIELDS[Args]}
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def lenient_event(data: bytes) -> tuple[Event, bool] | None:
    """For valid JSON with a field of another type, and whether any that had a value was lost.

    A table that is written back as JSON has null wherever an event had no such field.
    """
    try:
        fields = _decode_fields(data)
        listed = bytes(fields.pop("args", b""))
        args = _decode_fields(listed) if listed.startswith(b"{") else {}
    except UNDECODABLE:
        return None
    (head, lost), (rest, lost_args) = _converted(fields, Event), _converted(args, Args)
    return Event(**head, args=Args(**rest)), lost or lost_args


def _converted(
    found: dict[str, msgspec.Raw], kind: type[Event | Args]
) -> tuple[dict[str, Any], bool]:
    values, lost = {}, False
    for field in _FIELDS[kind]:
        if (text := bytes(found.get(field.encode_name, b"null"))) != b"null":
            try:
                values[field.name] = _lax(text, field.type)
            except UNDECODABLE:
                lost = True
    return values, lost


def salvage_event(data: bytes) -> Event | None:
    """Pick the fields out one by one. None if the bytes are not recognisably one event."""
    if not (data.startswith(b"{") and data.endswith(b"}")):
        return None
    name, data = _cut_text(data, _NAME_START, _BEFORE_EVENT_KEY, _BEFORE_ANY_KEY)
    call_stack, data = _cut_text(data, _STACK_START, _BEFORE_ANY_KEY)
    pairs = _PAIR.findall(data)
    keys = [key for key, _ in pairs]
    # Lost bytes can fuse two events, and the fields of one must not pass for the other's.
    if keys.count(b"ph") != 1 or any(keys.count(key) > 1 for key in (b"ts", b"dur", b"args")):
        return None
    found = dict(reversed(pairs))
    fields: dict[str, Any] = {}
    args: dict[str, Any] = {"call_stack": call_stack}
    for key, value in found.items():
        with contextlib.suppress(*UNDECODABLE):  # `inf` and `nan` become unknown
            if key in _EVENT_FIELDS:
                fields[key.decode()] = _lax(value, _EVENT_FIELDS[key])
            elif key in _ARG_FIELDS:
                field = _ARG_FIELDS[key]
                args[field.name] = _lax(value.rstrip(b", \t\r\n"), field.type)
    start = msgspec.Raw(found[b"ts"].replace(b"\0", b"?")) if b"ts" in found else ABSENT
    return Event(name=name, ts=start, args=Args(**args), **fields)


def read_header(before: bytes, after: bytes) -> Header:
    """From the text on both sides of the event list."""
    for text in (before + b"0" + after, before + b"0}"):
        with contextlib.suppress(*UNDECODABLE):
            header = decode_header(text)
            if not after or text.endswith(after):
                return header
            break
    else:
        header = Header()
    # A Windows `traceName` alone spoils the JSON, and the base time and rank may come after it.
    return msgspec.structs.replace(header, **_salvage_header(before + after))


def _salvage_header(data: bytes) -> dict[str, Any]:
    found: dict[str, Any] = {}
    text = data.decode(errors="replace")
    for field in msgspec.structs.fields(Header):
        if key := re.search(rf'"{field.encode_name}"\s*+:\s*+', text):
            with contextlib.suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(text, key.end())
                if end < len(text):  # a number at the very end may have lost digits
                    found[field.name] = msgspec.json.decode(json.dumps(value))
    rank = re.search(r'"distributedInfo"\s*+:\s*+\{[^{}]{0,200}?"rank"[\s:"]++(\d{1,9})\D', text)
    if rank:
        found.setdefault("distributed_info", {"rank": int(rank[1])})
    return found


def _lax(value: bytes, kind: Any) -> Any:
    return msgspec.json.decode(value, type=kind, strict=False)


def _cut_text(data: bytes, start: re.Pattern[bytes], *ends: re.Pattern[bytes]) -> tuple[str, bytes]:
    """A string whose quotes can't be trusted, and the event without it."""
    if opening := start.search(data):
        for end in ends:
            if closing := end.search(data, opening.end()):
                text = _unescape(data[opening.end() : closing.start()])
                return text, data[: opening.start()] + data[closing.start() + 1 :]
    return "", data


def _unescape(raw: bytes) -> str:
    text = raw.decode(errors="replace")
    # One broken escape shows that none was meant: in `src\nets\unet.py`, `\n` is no newline.
    if "\\" not in text or "\\" in _ESCAPE.sub("", text):
        return text
    quoted = _ESCAPE_OR_QUOTE.sub(lambda match: '\\"' if match[0] == '"' else match[0], text)
    value: str = json.loads(f'"{quoted}"', strict=False)
    return value.encode(errors="replace").decode()  # a lone surrogate is not text
