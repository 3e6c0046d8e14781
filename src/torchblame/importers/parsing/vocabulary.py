"""Small numbers for the names, threads and streams of a trace."""

import zlib
from collections.abc import Hashable
from typing import TypeVar

from torchblame.importers.parsing.events import Id
from torchblame.importers.parsing.numbers import natural

Key = TypeVar("Key", bound=Hashable)


def plain_id(spelled: Id) -> str:
    """The same text for every spelling of a number."""
    number = natural(spelled)
    return str(spelled if number is None else number)


class Interned(dict[Key, int]):
    """Numbers its keys in the order they are first looked up."""

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self)
        return number


class Threads(dict[tuple[Id, Id], int]):
    """One number for each host thread: its own id where that is a number and unique."""

    def __init__(self) -> None:
        super().__init__()
        self.pids: dict[int, str] = {}
        self._known: dict[tuple[str, str], int] = {}

    def __missing__(self, key: tuple[Id, Id]) -> int:
        # In 2021 the same thread is "5555" on operators and 5555 on memory events.
        pid, tid = spelled = plain_id(key[0]), plain_id(key[1])
        if spelled not in self._known:
            number = natural(tid, 10**15)
            if number is None or number in self.pids:
                number = 10**15 + len(self.pids)
            self._known[spelled] = number
            self.pids[number] = pid
        self[key] = self._known[spelled]
        return self[key]


class Numbered(dict[Id, int]):
    """Devices and streams, which are spelled 7, "7" or "stream 7"."""

    def __missing__(self, spelled: Id) -> int:
        number = natural(str(spelled).strip().rpartition(" ")[2], 10**9)
        if number is None:
            number = 10**9 + zlib.crc32(ascii(spelled).encode()) % 10**9
        self[spelled] = number
        return number


class Vocabulary:
    """The numbering that all windows of one process share."""

    def __init__(self) -> None:
        self.names = Interned[str]()
        self.functions = Interned[str]()
        self.call_stacks = Interned[str]()
        self.inputs = Interned[bytes]()
        self.threads = Threads()
        self.thread_names: dict[tuple[str, str], str] = {}
        self.streams = Numbered()
