"""How far a rank has come in each of its process groups. The file lies beside its heartbeat."""

import contextlib
from pathlib import Path

import msgspec

from torchblame.store.heartbeat import Frame

GROUPS_FILE = "heartbeat.groups.json"


class Call(msgspec.Struct, kw_only=True):
    name: str  # "allreduce", "send"
    sequence: int  # from 1; of a send or a receive, among those to or from its peer
    bytes: int | None = None
    stack: list[Frame] = []  # outermost first; empty on autograd's own threads


class Transfers(msgspec.Struct):
    """The latest sends to one peer, or receives from it. The last one's number is their count."""

    peer: int | None  # in the whole job; None for receives from anyone
    recent: list[Call]


class Group(msgspec.Struct, kw_only=True):
    name: str
    backend: str
    ranks: list[int]
    started: int | None = None  # the number of the last collective issued
    # The rest of the collectives' state is read only while the rank makes no steps, and only where
    # torch has a flight recorder.
    finished: int | None = None
    unfinished: list[Call] = []  # the first few, oldest first
    sends: list[Transfers] = []
    receives: list[Transfers] = []


class GroupState(msgspec.Struct, kw_only=True):
    at_rest: bool  # the rank had stood still for a while, so the numbers are not a passing moment's
    groups: list[Group]


def read_group_state(folder: Path) -> GroupState | None:
    with contextlib.suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
        return msgspec.json.decode((folder / GROUPS_FILE).read_bytes(), type=GroupState)
    return None
