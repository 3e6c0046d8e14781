"""Names of threads, including those that come and go between two writes."""

import functools
import threading
from collections.abc import Callable

from torchblame.record.hooking.patches import Patches
from torchblame.record.rows import Rows


class ThreadNames:
    def __init__(self, rows: Rows, observing: Callable[[], bool]) -> None:
        self._rows = rows["threads"]
        self._observing = observing
        self._patches = Patches()
        # A new thread calls this as it starts.
        if hasattr(threading.Thread, "_set_native_id"):
            self._patches.replace(threading.Thread, "_set_native_id", self._wrap)

    def remove(self) -> None:
        self._patches.undo()

    def _wrap(self, original: Callable[[threading.Thread], None]) -> Callable[..., None]:
        @functools.wraps(original)
        def set_native_id(thread: threading.Thread) -> None:
            original(thread)
            if self._observing():
                self._rows.append((thread.native_id, thread.name))

        return set_native_id
