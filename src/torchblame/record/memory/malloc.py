"""How much of the process's memory is only room that glibc's malloc keeps for later."""

import ctypes
import sys
import time
from collections.abc import Callable

_FIGURES, _FREE = 10, 8  # `struct mallinfo`, and its `fordblks`
# The count visits every free block: microseconds as a rule, 0.1 s with half a million of them.
_FIRST_ALLOWANCE_NS, _SHARE_OF_RUN = 20 * 10**6, 0.001


def _glibc_counter() -> Callable[[], int] | None:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    # Before glibc 2.33 there is only the narrow one, which counts up to 4 GiB.
    for name, width in (("mallinfo2", ctypes.c_size_t), ("mallinfo", ctypes.c_uint)):
        if function := getattr(library, name, None):
            fields = {"_fields_": [("figures", width * _FIGURES)]}
            function.restype = type("Figures", (ctypes.Structure,), fields)
            return lambda: int(function().figures[_FREE])
    return None


class FreeRoom:
    def __init__(
        self,
        start_ns: int,
        count: Callable[[], int] | None = None,
        clock: Callable[[], int] = time.thread_time_ns,
    ) -> None:
        self._count = count or _glibc_counter()
        self._clock = clock
        self._start_ns = start_ns
        self._spent_ns = 0

    def read(self, now_ns: int) -> int | None:
        """In bytes. None without glibc, and while counting has used up its share of the run."""
        allowance_ns = _FIRST_ALLOWANCE_NS + _SHARE_OF_RUN * (now_ns - self._start_ns)
        if not self._count or self._spent_ns > allowance_ns:
            return None
        began_ns = self._clock()
        free = self._count()
        self._spent_ns += self._clock() - began_ns
        return free
