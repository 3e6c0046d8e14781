"""Samples stacks from a Python thread: on the portable recorder, and before torch is imported."""

import _thread
import contextlib
import signal
import sys
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchblame.record.pulse.frames import read_stacks
from torchblame.record.pulse.samples import NO_STACK, Place, Taken
from torchblame.record.pulse.switch_interval import SwitchInterval, cpu_ns

_TICK_S, _CLOSE_TICK_S = 0.02, 0.001
_MOST_STACKS, _MOST_SAMPLES = 200_000, 1 << 18
_IMPORT = "<frozen importlib._bootstrap>", "_find_and_load"
_GOLDEN_FRACTION = 0.618033988749895
_NAMES_HOLD_NS = 10**9
# The loop has company if other threads have worked for this share of about the last 0.2 s.
_COMPANY_SHARE, _COMPANY_MEMORY_NS = 0.05, 2 * 10**8
# A library such as gevent may replace these later.
_start_thread, _new_lock = _thread.start_new_thread, _thread.allocate_lock


@dataclass
class Watched:
    """One of the program's threads."""

    sampled_ns: int
    places: list[Place] = field(default_factory=list)  # outermost first
    since_ns: list[int] = field(default_factory=list)  # when each frame came to where it is
    stack: int = NO_STACK
    last_sample: int = -1
    cpu_ns: int | None = None

    def worked_ns(self, now_cpu_ns: int | None, moved: bool, now_ns: int) -> int:
        """Since it was last sampled."""
        before, self.cpu_ns = self.cpu_ns, now_cpu_ns
        if before is None or now_cpu_ns is None:
            return (now_ns - self.sampled_ns) * moved
        return now_cpu_ns - before

    def move_to(self, places: list[Place], now_ns: int) -> None:
        same = 0
        for old, new in zip(self.places, places, strict=False):
            if old != new:
                break
            same += 1
        self.since_ns[same:] = [now_ns] * (len(places) - same)
        self.places = places


class ThreadSampler:
    """Its thread is no `threading.Thread`, so the program neither sees it nor waits for it."""

    def __init__(self, counts: bool = True, compiler_entries: Sequence[tuple[str, str]] = ()):
        """Without `counts`, it only keeps `watched` up to date."""
        self.tick_s = _TICK_S
        self.loop_thread = _thread.get_native_id()
        self.folds_imports = True  # start-up's imports would bring in thousands of files
        self.close_look_ns = 0  # how much longer to sample at a high rate, while `may_look_closely`
        self.may_look_closely = False
        self.may_hurry_the_gil = counts  # see `switch_interval.py`
        self.crowded_ns = 0  # how long other threads have kept it from looking closely
        self.watched: dict[int, Watched] = {}
        self._counts = counts
        self._compiler_entries = compiler_entries
        self._first_thread = {_thread.get_ident(): self.loop_thread}
        self._native_ids: dict[int, int] = {}
        self._listed: tuple[set[int], int] = set(), 0  # the threads that were looked up, and when
        self._children: dict[tuple[int, Place], tuple[int, bool]] = {}
        self._new_stacks: list[tuple[int, Place]] = []
        self._samples = array("q")
        self._company = 0.0
        self._switch = SwitchInterval()
        self._lock, self._running, self._asked_to_stop = _new_lock(), _new_lock(), _new_lock()

    def start(
        self,
        begin: Callable[[], None] = lambda: None,
        after_tick: Callable[[int], None] = lambda now_ns: None,
        with_stacks: bool = True,
    ) -> None:
        """Both are called on the sampler's thread."""
        self._asked_to_stop.acquire()
        self._running.acquire()
        with _signals_blocked():
            try:
                _start_thread(self._run, (begin, after_tick, with_stacks, time.perf_counter_ns()))
            except RuntimeError:  # the system has no thread to give
                self._running.release()

    def stop(self, forked: bool = False) -> None:
        if not forked and self._asked_to_stop.locked():
            self._asked_to_stop.release()
            self._running.acquire(timeout=5)  # a heartbeat may be waiting for a slow disk
        self._switch.shorten(False)

    def take(self) -> Taken:
        with self._lock:
            numbers, self._samples = self._samples, array("q")
            stacks, self._new_stacks = self._new_stacks, []
        return Taken(zip(*[iter(numbers)] * 4, strict=True), stacks)

    def _run(
        self,
        begin: Callable[[], None],
        after_tick: Callable[[int], None],
        with_stacks: bool,
        previous_ns: int,
    ) -> None:
        phase = 0.0
        try:
            begin()
            while True:
                alone = self._company < _COMPANY_SHARE
                wants_close_look = self.may_look_closely and self.close_look_ns > 0
                closely = wants_close_look and alone
                self._switch.shorten(with_stacks and self.may_hurry_the_gil and alone)
                # Jitter keeps the samples from locking on to a loop's period.
                phase = (phase + _GOLDEN_FRACTION) % 1
                wait_s = (_CLOSE_TICK_S if closely else self.tick_s) * (0.6 + 0.8 * phase)
                if self._asked_to_stop.acquire(timeout=wait_s):
                    self._asked_to_stop.release()
                    return
                now_ns = time.perf_counter_ns()
                if with_stacks:
                    self._tick(read_stacks(), previous_ns, now_ns)
                self.close_look_ns -= (now_ns - previous_ns) * closely
                self.crowded_ns += (now_ns - previous_ns) * (wants_close_look and not alone)
                previous_ns = now_ns
                after_tick(now_ns)
        except Exception:  # such as an audit hook's refusal; the rest is reported as unexplained
            self._switch.shorten(False)
        finally:
            self._running.release()

    def _tick(self, stacks: dict[int, list[Place]], previous_ns: int, now_ns: int) -> None:
        watched, others_ns = {}, 0
        with self._lock:
            for ident, native_id in self._threads(stacks, now_ns).items():
                if places := stacks.get(ident):
                    thread = self.watched.get(native_id) or Watched(previous_ns)
                    watched[native_id] = thread
                    moved = places != thread.places
                    if native_id != self.loop_thread and self.may_hurry_the_gil:
                        others_ns += thread.worked_ns(cpu_ns(native_id), moved, now_ns)
                    if moved:
                        thread.move_to(places, now_ns)
                        thread.stack = self._stack_of(places) if self._counts else NO_STACK
                    self._add_sample(native_id, thread, now_ns)
        self.watched = watched
        kept = _COMPANY_MEMORY_NS / (_COMPANY_MEMORY_NS + now_ns - previous_ns)
        self._company = kept * (self._company + others_ns / _COMPANY_MEMORY_NS)

    def _threads(self, stacks: dict[int, list[Place]], now_ns: int) -> dict[int, int]:
        """The native ids of those that `threading` knows, which leaves out torchblame's own."""
        listed, listed_ns = self._listed
        if stacks.keys() != listed or now_ns - listed_ns > _NAMES_HOLD_NS:
            self._listed = set(stacks), now_ns
            known: list[Any] = getattr(sys.modules.get("threading"), "enumerate", list)()
            self._native_ids = {t.ident: t.native_id for t in known if t.native_id}
            self._native_ids |= self._first_thread
            self._native_ids.pop(_thread.get_ident(), None)
        return self._native_ids

    def _add_sample(self, native_id: int, thread: Watched, now_ns: int) -> None:
        weight_ns, thread.sampled_ns = now_ns - thread.sampled_ns, now_ns
        samples, last = self._samples, thread.last_sample
        if thread.stack == NO_STACK:
            return
        if len(samples) < 4 * _MOST_SAMPLES:
            thread.last_sample = len(samples)
            samples.extend((now_ns, weight_ns, native_id, thread.stack))
        elif last >= 0 and samples[last + 2] == native_id:  # nobody takes them
            samples[last + 1] += weight_ns

    def _stack_of(self, places: list[Place]) -> int:
        stack, children = NO_STACK, self._children
        for place in places:
            if self.folds_imports and place[:2] == _IMPORT:
                break
            child = children.get((stack, place))
            if child is None:
                if len(children) >= _MOST_STACKS:
                    break
                child = children[stack, place] = len(children), self._starts_compiler(place)
                self._new_stacks.append((stack, (place[0], place[1], place[2] or 0)))
            stack, is_last = child
            if is_last:
                break
        return stack

    def _starts_compiler(self, place: Place) -> bool:
        file = place[0].replace("\\", "/")
        return any(
            file.endswith(file_end) and place[1].startswith(function_start)
            for file_end, function_start in self._compiler_entries
        )


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A thread inherits its mask, and signals are for the program's threads."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
