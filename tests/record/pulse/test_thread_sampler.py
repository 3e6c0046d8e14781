"""The sampler that is a Python thread."""

import gc
import sys
import threading
import time
from sys import getswitchinterval as true_interval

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
        assert sys.getswitchinterval() == usual_s
        if chosen_s:
            sys.setswitchinterval(chosen_s)
        sampler.stop()
        assert sys.getswitchinterval is true_interval
        assert true_interval() == pytest.approx(chosen_s or usual_s, abs=2e-6)
    finally:
        sys.setswitchinterval(usual_s + 1e-7)


@pytest.mark.skipif(sys.platform != "linux", reason="a thread's time on a core tells")
def test_threads_that_compete_keep_their_switch_interval_even_in_the_close_look():
    usual_s, sampler, done = true_interval(), ThreadSampler(), []

    def spin():
        while not done:
            pass

    sampler.close_look_ns, sampler.may_look_closely = 10**12, True
    thread = threading.Thread(target=spin)
    thread.start()
    sampler.start()
    try:
        deadline = time.monotonic() + 30
        while not (sampler.crowded_ns and true_interval() == usual_s):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        done.append(True)
        thread.join()
        sampler.stop()
