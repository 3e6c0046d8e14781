"""Finds forked DataLoader workers that copy their parent's memory, and the line that does it.

Reading a Python object changes its reference count, so the kernel copies its page. The resident
size doesn't change: shared pages become private ones.
"""

import json
import mmap
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch

from torchblame.record.hooking.compat import never_compile
from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.shield import suppress
from torchblame.record.hooking.wrapping import between
from torchblame.record.memory.system import OwnSize, pages_of
from torchblame.record.parts import Part, PartContext
from torchblame.record.workers.link import at_worker_start
from torchblame.store.schema import NONE

_SLOTS, _SLOT_BYTES, _MOST_FRAMES = 64, 8192, 12
_PAUSED = _SLOTS * _SLOT_BYTES  # a flag, after the slots
_READ_EVERY_BYTES = 4 * 2**20  # of page faults
_COST_SHARE = 0.005  # of a worker's time
_LEAST_BYTES = 16 * 2**20
_TRACE_NS, _MOST_TRACES, _ENOUGH_PAGES = 2 * 10**8, 5, 8
_MOST_ROWS = 10_000

Path = tuple[tuple[str, str, int], ...]


class WorkerCopies(Part):
    """The main process's side. Each worker has a slot in memory that only a fork inherits."""

    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._slots = mmap.mmap(-1, _PAUSED + 1)
        self._taken: dict[int, bytes] = {}
        self._rows_left = _MOST_ROWS
        at_worker_start.append(self._watch_worker)

    def window_opened(self) -> None:
        """Counting pages would pass for the batch's own time, so it waits out a short window."""
        self._slots[_PAUSED] = self._context.settings.schedule == "default"

    def window_closed(self) -> None:
        self._slots[_PAUSED] = False

    def tick(self, now_ns: int) -> None:
        for slot in range(_SLOTS):
            text = _read_slot(self._slots, slot)
            if text and text != self._taken.get(slot) and self._rows_left:
                with suppress(ValueError):  # caught half written
                    pid, batches, size, path = json.loads(text)
                    stack = NONE
                    for file, function, line in path:
                        stack = self._context.observer.child_stack(
                            stack, file, function, line, NONE
                        )
                    self._context.rows["worker_copies"].append(
                        (now_ns, pid, slot, batches, size, stack)
                    )
                    self._taken[slot] = text
                    self._rows_left -= 1

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        self.tick(end_ns)

    def close(self) -> None:
        if self._watch_worker in at_worker_start:
            at_worker_start.remove(self._watch_worker)

    def forked(self) -> None:
        """It may be a worker."""

    def _watch_worker(self) -> None:
        watch = _CopyWatch(self._slots, self._context.settings.stacks)
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            Patches().replace(fetcher, "fetch", between(watch.fetching, watch.fetched))


def _read_slot(slots: mmap.mmap, slot: int) -> bytes:
    start = slot * _SLOT_BYTES
    return slots[start : max(slots.find(b"\0", start, start + _SLOT_BYTES), start)]


def _faults() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class _CopyWatch:
    def __init__(self, slots: mmap.mmap, may_trace: bool) -> None:
        self._slots = slots
        self._shared_bytes, self._faults = _shared_bytes(), _faults()
        self._copied_bytes = self._batches = self._due_ns = 0
        self._is_copying = True  # until a reading says otherwise
        self._traces_left = _MOST_TRACES if may_trace else 0
        self._trace: _CopyTrace | None = None
        self._pages: Counter[Path] = Counter()
        self._path: Path = ()

    def fetching(self, *_: object) -> None:
        is_wanted = self._copied_bytes >= _LEAST_BYTES and self._traces_left
        if is_wanted and not self._slots[_PAUSED] and not sys.gettrace():
            self._traces_left -= 1
            self._trace = _CopyTrace(self._pages)

    def fetched(self, *_: object) -> None:
        self._batches += 1
        if self._trace:
            self._trace.stop()
            self._trace = None
            for path, pages in self._pages.most_common(1):
                self._path = path if pages > 1 else ()
                self._traces_left *= pages < _ENOUGH_PAGES
        # CPU time, so that a busy machine doesn't make readings rarer.
        faults, now_ns = _faults(), time.thread_time_ns()
        touched = (faults - self._faults) * mmap.PAGESIZE
        # While it copies, each tenth more is counted whatever that costs: such readings are few.
        has_grown = self._is_copying and touched >= self._copied_bytes // 10
        is_due = touched >= _READ_EVERY_BYTES and (has_grown or now_ns >= self._due_ns)
        if is_due and not self._slots[_PAUSED]:
            self._is_copying = self._count(faults - self._faults) > touched / 4
            self._due_ns = now_ns + int((time.thread_time_ns() - now_ns) / _COST_SHARE)
            self._faults = faults

    def _count(self, faults: int) -> int:
        pages, worker = pages_of(), get_worker_info()
        if not pages or not worker:
            return 0
        before, self._shared_bytes = self._shared_bytes, pages.shared_bytes
        # A page also stops being shared when the parent writes to it, with no fault here.
        copied = min(before - pages.shared_bytes, faults * mmap.PAGESIZE)
        self._copied_bytes = max(self._copied_bytes + copied, 0)
        if self._copied_bytes >= _LEAST_BYTES and worker.id < _SLOTS:
            report = os.getpid(), self._batches, self._copied_bytes, self._path
            text = json.dumps(report).encode()[: _SLOT_BYTES - 1] + b"\0"
            self._slots[worker.id * _SLOT_BYTES : worker.id * _SLOT_BYTES + len(text)] = text
        return max(copied, 0)


class _CopyTrace:
    """Counts the pages that each line of one batch copies, until one line stands out."""

    def __init__(self, pages: Counter[Path]) -> None:
        self._pages = pages
        self._size = OwnSize()
        self._path: Path = ()
        self._shared_bytes, self._own_bytes = _shared_bytes(), self._size.read() or 0
        self._faults = _faults()
        self._end_ns = time.thread_time_ns() + _TRACE_NS
        sys.settrace(self._on_event)

    def stop(self) -> None:
        self._size.close()
        if sys.gettrace() == self._on_event:
            sys.settrace(None)

    def _charge(self, faults: int) -> None:
        before, self._own_bytes = self._own_bytes, self._size.read() or 0
        # A copy leaves the resident size as it is, and that is far quicker to read.
        if faults * mmap.PAGESIZE > self._own_bytes - before:
            before, self._shared_bytes = self._shared_bytes, _shared_bytes()
            self._pages[self._path] += min((before - self._shared_bytes) // mmap.PAGESIZE, faults)

    @never_compile
    def _on_event(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        if faults := _faults() - self._faults:
            self._charge(faults)
        if time.thread_time_ns() > self._end_ns or self._pages[self._path] >= 4 * _ENOUGH_PAGES:
            self.stop()
            return None
        running = frame.f_back if event == "return" else frame
        path: list[tuple[str, str, int]] = []
        while running and len(path) < _MOST_FRAMES:
            code = running.f_code
            path.append((code.co_filename, code.co_qualname, running.f_lineno or 0))
            running = None if code.co_filename == fetch.__file__ else running.f_back
        self._path = tuple(reversed(path))
        self._faults = _faults()
        return self._on_event


def _shared_bytes() -> int:
    pages = pages_of()
    return pages.shared_bytes if pages else 0
