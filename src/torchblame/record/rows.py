"""Rows made in Python, on their way to the writer."""

from collections import deque
from typing import Any

from torchblame.errors import say
from torchblame.record.settings import Settings
from torchblame.store.schema import TABLES


class Rows:
    """Any thread may add. A row's values are in the schema's order."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[tuple[Any, ...]]] = {table: deque() for table in TABLES}
        self._noted: set[str] = set()

    def __getitem__(self, table: str) -> deque[tuple[Any, ...]]:
        return self._queues[table]

    def note(self, id: str, message: str, aloud: bool = False) -> None:
        """A warning for the report, once for each id."""
        if id not in self._noted:
            self._noted.add(id)
            self["notes"].append((id, message))
            if aloud:
                say(f"warning [{id}]: {message}")

    def warn(self, id: str, message: str) -> None:
        """A note that is seen once: in the launcher's summary, or now if none will follow."""
        self.note(id, message, aloud=Settings.inherited() is None)

    def take(self, table: str) -> list[tuple[Any, ...]]:
        queue = self._queues[table]
        return [queue.popleft() for _ in range(len(queue))]
