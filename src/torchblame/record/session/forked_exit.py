"""Lets a forked child exit normally after its parent has used Kineto, torch's profiler.

Kineto's destructors wait for a thread that only the parent has, so the child would abort or hang.
"""

import ctypes
import sys

_kineto_was_used = False


def note_kineto_use() -> None:
    global _kineto_was_used
    _kineto_was_used = True


def skip_parents_destructors() -> None:
    """In the child. They run last, once Python has finished, and C's handlers run latest first."""
    if _kineto_was_used and sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.on_exit(libc["_exit"], None)  # which is given the exit status
            libc["__cxa_atexit"](libc.fflush, None, None)
