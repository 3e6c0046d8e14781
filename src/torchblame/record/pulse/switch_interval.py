"""Lets a sampler that is a Python thread have the GIL when it asks.

At Python's switch interval of 5 ms, a sample that falls in plain Python would be taken at the next
operator, which releases the GIL. Only a thread that is waiting for the GIL heeds the interval. So
while the loop's is the program's only thread at work, a short one concerns the sampler alone.
"""

import functools
import sys
import time

_PROMPT_S = 2e-5
_read, _write = sys.getswitchinterval, sys.setswitchinterval


class SwitchInterval:
    """The program reads its own value all along, and one that it sets is left alone."""

    def __init__(self) -> None:
        self._usual_s = _read()
        self._short_s: float | None = None  # as it reads back, while it is ours

        @functools.wraps(_read)
        def programs_own() -> float:
            present_s = _read()
            return self._usual_s if present_s == self._short_s else present_s

        self._programs_own = programs_own

    def shorten(self, wanted: bool) -> None:
        if wanted == (self._short_s is not None):
            return
        if not wanted:
            if _read() == self._short_s:
                _write(self._usual_s + 1e-7)  # it is rounded down to microseconds
            self._short_s = None
            if sys.getswitchinterval is self._programs_own:
                sys.getswitchinterval = _read
        elif _read() == self._usual_s and sys.getswitchinterval is _read:
            sys.getswitchinterval = self._programs_own
            self._short_s = 1e-6 * int(1e6 * _PROMPT_S)
            _write(_PROMPT_S)


def cpu_ns(native_id: int) -> int | None:
    """Of a thread, on Linux. One that goes round a loop is always seen on the same line."""
    if sys.platform != "linux":
        return None
    try:
        return time.clock_gettime_ns(~native_id << 3 | 6)  # as pthread_getcpuclockid makes it
    except OSError:  # it has ended
        return None
