"""Samples the program's start, until torch is imported and a session takes over."""

import os
import time
from typing import NamedTuple

from torchblame.record.pulse.samples import Taken
from torchblame.record.pulse.thread_sampler import ThreadSampler

# A process may never import torch, so the samples thin out.
_TICK_SHARE_OF_RUN = 0.001


class Start(NamedTuple):
    start_ns: int
    taken: Taken


_running: list[tuple[int, ThreadSampler]] = []


def start() -> None:
    sampler, start_ns = ThreadSampler(), time.perf_counter_ns()
    sampler.may_hurry_the_gil = False

    def slow_down(now_ns: int) -> None:
        sampler.tick_s = max(sampler.tick_s, (now_ns - start_ns) / 1e9 * _TICK_SHARE_OF_RUN)

    sampler.start(after_tick=slow_down)
    _running.append((start_ns, sampler))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_running.clear)


def stop() -> Start | None:
    """What it saw; None if it was not running."""
    if not _running:
        return None
    start_ns, sampler = _running.pop()
    sampler.stop()
    return Start(start_ns, sampler.take())
