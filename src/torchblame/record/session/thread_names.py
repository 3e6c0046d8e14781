"""Names of threads, including those that come and go between two writes."""

import functools
import threading
from collections.abc import Callable

from torchblame.record.hooking.patches import Patches
from torchblame.record.parts import Part, PartContext


class ThreadNames(Part):
    def __init__(self, context: PartContext) -> None:
        self._rows = context.rows["threads"]
        self._observing = False
        self._patches = Patches()
        # A new thread calls this as it starts.
        if hasattr(threading.Thread, "_set_native_id"):
            self._patches.replace(threading.Thread, "_set_native_id", self._wrap)

    def window_opened(self) -> None:
        self._observing = True

    def window_closed(self) -> None:
        self._observing = False

    def close(self) -> None:
        self._patches.undo()

    def _wrap(self, original: Callable[[threading.Thread], None]) -> Callable[..., None]:
        @functools.wraps(original)
        def set_native_id(thread: threading.Thread) -> None:
            original(thread)
            if self._observing:
                self._rows.append((thread.native_id, thread.name))

        return set_native_id
