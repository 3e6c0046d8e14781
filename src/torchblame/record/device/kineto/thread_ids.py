"""Finds the system's id for a thread that CUPTI has named."""

import bisect
import functools
import threading
from collections.abc import Callable
from time import perf_counter_ns

from torchblame.record.hooking.native_ids import native_id_of
from torchblame.record.hooking.patches import Patches
from torchblame.store.schema import NONE


def _as_cupti_has_it(handle: int) -> int:
    """For a thread that Kineto has not met: the low half of its `pthread_t`, signed."""
    return (handle + 2**31) % 2**32 - 2**31


class ThreadIds:
    """A `pthread_t` is used again as soon as its thread has ended, so the time matters."""

    def __init__(self, on_new_thread: Callable[[], None]) -> None:
        self._on_new_thread = on_new_thread
        self._lives: dict[int, list[tuple[int, int]]] = {}  # since when it was which thread
        self._patches = Patches()

    def follow(self) -> None:
        self._lives = {}
        for thread in threading.enumerate():
            if thread.ident and (native_id := native_id_of(thread)):
                self.meet(thread.ident, native_id)
        # A thread calls these as it starts and as it ends.
        if hasattr(threading.Thread, "_set_native_id"):
            self._patches.replace(threading.Thread, "_set_native_id", self._wrap_start)
            self._patches.replace(threading.Thread, "_delete", self._wrap_end)

    def unfollow(self) -> None:
        self._patches.undo()

    def meet(self, handle: int, thread: int) -> None:
        """For a live one, which Python may not have started."""
        lives = self._lives.setdefault(_as_cupti_has_it(handle), [(0, NONE)])
        if lives[-1][1] == NONE:
            lives[-1] = lives[-1][0], thread

    def __call__(self, known_as: int, time_ns: int) -> int:
        lives = self._lives.get(_as_cupti_has_it(known_as))
        thread = lives[bisect.bisect(lives, (time_ns + 1,)) - 1][1] if lives else NONE
        return known_as if thread == NONE else thread

    def _wrap_start(self, original: Callable[[threading.Thread], None]) -> Callable[..., None]:
        @functools.wraps(original)
        def set_native_id(thread: threading.Thread) -> None:
            original(thread)
            self._from_now_on(threading.get_native_id())
            self._on_new_thread()

        return set_native_id

    def _wrap_end(self, original: Callable[[threading.Thread], None]) -> Callable[..., None]:
        @functools.wraps(original)
        def delete(thread: threading.Thread) -> None:
            self._from_now_on(NONE)
            original(thread)

        return delete

    def _from_now_on(self, thread: int) -> None:
        lives = self._lives.setdefault(_as_cupti_has_it(threading.get_ident()), [(0, NONE)])
        lives.append((perf_counter_ns(), thread))
