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
from torchblame.record.memory.system import pages_of
from torchblame.record.parts import Part, PartContext
from torchblame.record.workers.link import at_worker_start
from torchblame.store.schema import NONE

_SLOTS, _SLOT_BYTES, _MOST_FRAMES = 64, 8192, 12
_READ_EVERY_BYTES = 4 * 2**20  # of page faults
_COST_SHARE = 0.05  # of a worker's time while it is copying, and a tenth of that otherwise
_LEAST_BYTES = 16 * 2**20
_TRACE_NS, _MOST_TRACES, _LEAST_PAGES = 10**8, 3, 8
_MOST_ROWS = 10_000

Path = tuple[tuple[str, str, int], ...]


class WorkerCopies(Part):
    """The main process's side. Each worker has a slot in memory that only a fork inherits."""

    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._slots = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
        self._taken: dict[int, bytes] = {}
        self._rows_left = _MOST_ROWS
        at_worker_start.append(self._watch_worker)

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
        self._shared_bytes: int | None = None
        self._copied_bytes = self._batches = self._faults = self._due_ns = 0
        self._traces_left = _MOST_TRACES if may_trace else 0
        self._trace: _CopyTrace | None = None
        self._path: Path = ()

    def fetching(self, *_: object) -> None:
        if self._copied_bytes >= _LEAST_BYTES and self._traces_left and not sys.gettrace():
            self._traces_left -= 1
            self._trace = _CopyTrace()

    def fetched(self, *_: object) -> None:
        self._batches += 1
        if self._trace:
            self._path, self._trace = self._trace.stop(), None
            self._traces_left *= not self._path
        faults, now_ns = _faults(), time.perf_counter_ns()
        is_due = (faults - self._faults) * mmap.PAGESIZE >= _READ_EVERY_BYTES
        if (is_due and now_ns >= self._due_ns) or self._batches == 1:
            copied = self._count(faults - self._faults)
            share = _COST_SHARE if copied or self._batches == 1 else _COST_SHARE / 10
            self._due_ns = now_ns + int((time.perf_counter_ns() - now_ns) / share)
            self._faults = faults

    def _count(self, faults: int) -> int:
        pages, worker = pages_of(), get_worker_info()
        if not pages or not worker:
            return 0
        before, self._shared_bytes = self._shared_bytes or 0, pages.shared_bytes
        # A page also stops being shared when the parent writes to it, with no fault here.
        copied = min(before - pages.shared_bytes, faults * mmap.PAGESIZE)
        self._copied_bytes = max(self._copied_bytes + (copied if before else 0), 0)
        if self._copied_bytes >= _LEAST_BYTES and worker.id < _SLOTS:
            report = os.getpid(), self._batches, self._copied_bytes, self._path
            text = json.dumps(report).encode()[: _SLOT_BYTES - 1] + b"\0"
            self._slots[worker.id * _SLOT_BYTES : worker.id * _SLOT_BYTES + len(text)] = text
        return max(copied, 0)


class _CopyTrace:
    """Counts the pages that each line of one batch copies, for a tenth of a second at most."""

    def __init__(self) -> None:
        self._pages: Counter[Path] = Counter()
        self._path: Path = ()
        self._shared_bytes, self._faults = _shared_bytes(), _faults()
        self._end_ns = time.perf_counter_ns() + _TRACE_NS
        sys.settrace(self._on_event)

    def stop(self) -> Path:
        if sys.gettrace() == self._on_event:
            sys.settrace(None)
        most = self._pages.most_common(1)
        return most[0][0] if most and most[0][1] >= _LEAST_PAGES else ()

    @never_compile
    def _on_event(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        if time.perf_counter_ns() > self._end_ns:
            sys.settrace(None)
            return None
        if faults := _faults() - self._faults:
            before, self._shared_bytes = self._shared_bytes, _shared_bytes()
            self._pages[self._path] += min((before - self._shared_bytes) // mmap.PAGESIZE, faults)
        running = frame.f_back if event == "return" else frame
        path = []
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
