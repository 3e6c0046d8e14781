"""Tunes a process that does nothing but read. `load` leaves its caller's process as it is."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

# Reading makes many large arrays that live briefly. Allocators would hand each back to the kernel,
# and faulting the next one in costs a fifth of a large report's time.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_GLIBC = {_M_TRIM_THRESHOLD: 1 << 30, _M_MMAP_THRESHOLD: 32 << 20, _M_ARENA_MAX: 1}
_ENVIRONMENT = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # so that Arrow and NumPy reuse each other's blocks
    "OPENBLAS_NUM_THREADS": "1",  # there is no linear algebra, and its threads are slow to start
}


def prepare_to_read() -> None:
    """Call it before NumPy and PyArrow are imported."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if sys.platform == "linux":
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none
            for option, size in _GLIBC.items():
                mallopt(option, size)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """What imports make lives until exit, so the garbage collector need never look at it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
