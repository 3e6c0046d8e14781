"""The sampler that is a Python thread."""

import gc
import sys
import threading
import time

import pytest

from torchblame.record.pulse.frames import read_stacks
from torchblame.record.pulse.thread_sampler import ThreadSampler, Watched


@pytest.mark.parametrize("collecting", [True, False])
def test_all_threads_are_read_and_the_collector_is_left_as_it_was(collecting):
    arrived, leave = threading.Event(), threading.Lock()

    def descend(depth):
        return descend(depth - 1) if depth else (arrived.set(), leave.acquire())

    with leave:
        thread = threading.Thread(target=descend, args=[5])
        thread.start()
        arrived.wait()
        (gc.enable if collecting else gc.disable)()
        try:
            stacks, line = read_stacks(), sys._getframe().f_lineno
            assert gc.isenabled() == collecting
        finally:
            gc.enable()
    thread.join()
    functions = [function.rpartition(".")[2] for _, function, _ in stacks[thread.ident]]
    assert functions[:9] == ["_bootstrap", "_bootstrap_inner", "run", *["descend"] * 6]
    assert stacks[threading.get_ident()][-3][::2] == (__file__, line)


def test_each_frame_knows_since_when_it_has_stood_still():
    thread = Watched(0)
    thread.move_to([("a", "main", 1), ("a", "step", 5), ("a", "load", 9)], 10)
    thread.move_to([("a", "main", 1), ("a", "step", 6)], 20)
    thread.move_to([("a", "main", 1), ("a", "step", 6), ("a", "load", 9)], 30)
    assert thread.since_ns == [10, 20, 30]


@pytest.mark.parametrize("chosen_s", [None, 0.05])
def test_the_switch_interval_is_given_back_and_the_programs_own_stays(chosen_s):
    usual_s, sampler = sys.getswitchinterval(), ThreadSampler()
    sampler.start()
    try:
        while not sampler.watched:
            time.sleep(0.01)
        if chosen_s:
            sys.setswitchinterval(chosen_s)
        sampler.stop()
        assert sys.getswitchinterval() == pytest.approx(chosen_s or usual_s, abs=2e-6)
    finally:
        sys.setswitchinterval(usual_s + 1e-7)
