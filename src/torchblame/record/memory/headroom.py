"""Follows the host's memory against its limit, and writes often once the kernel may step in."""

import os
import time

from torchblame.record.memory import system
from torchblame.record.parts import Part, PartContext, Step
from torchblame.store.heartbeat import worker_pids

_LEAST_GAP_NS, _GAP_SHARE_OF_RUN = 10**9, 0.01
_STEP_GAP_NS = 10**8
_COST_SHARE = 0.002  # of the time, for counting the workers' pages
_NEAR_SHARE = 0.2  # of the limit is left


class Headroom(Part):
    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._due_ns = self._step_due_ns = self._workers_due_ns = self._workers_bytes = 0
        self._alarm_bytes: int | None = None  # our own size at which to write at once
        self._is_near = False
        self._size = system.OwnSize()
        stated = os.environ.get(system.LIMIT_KEY)
        if stated and not system.parse_size(stated):
            context.rows.note(
                "bad-memory-limit",
                f"{system.LIMIT_KEY} is no size, and is passed over. Write it like 24GiB.",
            )

    def step_ended(self, step: Step) -> None:
        """The writer's thread sleeps for seconds, in which a fast leak can end the process."""
        if step.end_ns >= self._step_due_ns:
            self._step_due_ns = step.end_ns + _STEP_GAP_NS
            if self._alarm_bytes and (self._size.read() or 0) > self._alarm_bytes:
                self._alarm_bytes, self._due_ns = None, 0
                self._context.write_soon()

    def tick(self, now_ns: int) -> None:
        if now_ns >= self._due_ns:
            self._read(now_ns)

    def before_write(self) -> None:
        if self._is_near:
            self._is_near = False
            self._context.observer.catch_up()

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        self._read(end_ns)

    def close(self) -> None:
        self._size.close()

    def _read(self, now_ns: int) -> None:
        gap_ns = (now_ns - self._context.meta.start_ns) * _GAP_SHARE_OF_RUN
        self._due_ns = now_ns + max(_LEAST_GAP_NS, int(gap_ns))
        own, workers = self._size.read(), self._count_workers(now_ns)
        if own is None or not (limit := system.tightest_limit(own + workers)):
            return
        self._context.rows["host_memory"].append((now_ns, own, workers, *limit))
        # Each time a third of what is left has gone, so a kill finds the recording up to date.
        self._alarm_bytes = own + max(limit.available_bytes // 3, limit.bytes // 100)
        self._is_near = limit.available_bytes < _NEAR_SHARE * limit.bytes

    def _count_workers(self, now_ns: int) -> int:
        if now_ns >= self._workers_due_ns:
            began_ns = time.thread_time_ns()
            pages = map(system.pages_of, worker_pids(self._context.folder))
            self._workers_bytes = sum(each.private_bytes for each in pages if each)
            self._workers_due_ns = now_ns + int((time.thread_time_ns() - began_ns) / _COST_SHARE)
        return self._workers_bytes
