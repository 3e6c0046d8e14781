"""The system's ids of Python's threads."""

import functools
import os
import sys
import threading


def native_id_of(thread: threading.Thread) -> int | None:
    """After `os.fork`, older Pythons leave the main thread with its id in the parent."""
    if sys.platform == "linux" and thread is threading.main_thread():
        return _own_or_first(thread.native_id, os.getpid())
    return thread.native_id


@functools.cache
def _own_or_first(native_id: int | None, pid: int) -> int | None:
    return native_id if os.path.exists(f"/proc/self/task/{native_id}") else pid
