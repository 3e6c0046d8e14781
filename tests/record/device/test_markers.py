"""The pace's clock, the bounded wait, and who launched what, without a device."""

import threading
from time import perf_counter_ns

import pytest

from torchblame.record.device import devices
from torchblame.record.device.kineto.thread_ids import ThreadIds
from torchblame.record.device.launch_sites import launch_sites
from torchblame.record.device.markers import wait_while_moving
from torchblame.record.device.pace import Marker, Timeline

MS = 10**6


class Device:
    """Runs each step's work after the last, by a clock of its own."""

    def __init__(self, drift=0.0):
        self.now_ns, self.free_ns, self.rate = 1000 * MS, 0, 1 + drift
        self.timeline = Timeline(0, lambda: self.now_ns, release=lambda device, event: None)
        self.truth, self.found = [], []

    def step(self, host_ms, device_ms):
        self.free_ns = max(self.free_ns, self.now_ns) + int(device_ms * MS)
        self.now_ns += int(host_ms * MS)
        self.truth.append(max(self.free_ns, self.now_ns))
        event = Event(self, self.truth[-1])
        self.timeline.pending.append(Marker(0, event, self.now_ns, self.now_ns))
        self.found += [marker.done_ns for marker in self.timeline.take_reached()]

    def drain(self):
        self.now_ns = max(self.now_ns, self.free_ns)
        self.found += [marker.done_ns for marker in self.timeline.take_reached()]


class Event:
    def __init__(self, device, at_ns):
        self.device, self.at_ns = device, at_ns

    def query(self):
        return self.at_ns <= self.device.now_ns

    def elapsed_time(self, other):
        return (other.at_ns - self.at_ns) * self.device.rate / MS


def test_an_anchor_makes_every_time_exact_though_the_device_is_never_idle():
    device = Device()
    device.timeline.set_anchor(Event(device, device.now_ns), device.now_ns)
    for _ in range(50):
        device.step(0.4, 15)
    device.drain()
    assert device.found == device.truth


def test_once_the_device_has_been_seen_idle_every_time_is_exact():
    device = Device()
    device.step(100, 15)
    for _ in range(50):
        device.step(0.4, 15)
    device.drain()
    assert device.found == device.truth


def test_with_neither_the_pace_is_still_right_and_has_no_jump():
    device = Device()
    for step in range(200):
        device.step(0.4, 15)
        if step % 20 == 19:
            device.drain()
    gaps = [later - earlier for earlier, later in zip(device.found, device.found[1:], strict=False)]
    assert gaps == pytest.approx([15 * MS] * 199, rel=0.0011)


@pytest.mark.parametrize("drift", [1e-4, -1e-4])
def test_clocks_that_drift_apart_are_kept_together(drift):
    device = Device(drift)
    for _ in range(5000):
        device.step(20, 1)
    assert device.found == pytest.approx(device.truth, abs=10_000)


def test_a_wait_lasts_as_long_as_work_keeps_ending():
    counts = iter(range(100, -1, -1))  # 50 ms in all
    assert wait_while_moving(lambda: next(counts), patience_ns=lambda: 10 * MS)


def test_and_gives_up_when_none_does():
    assert not wait_while_moving(lambda: 1, patience_ns=lambda: MS)


def test_a_handle_that_is_used_again_is_the_thread_of_its_time():
    lives, ids = [], ThreadIds(on_new_thread=lambda: None)

    def note():
        lives.append((threading.get_ident() % 2**32, perf_counter_ns(), threading.get_native_id()))

    ids.follow()
    for _ in range(3):
        thread = threading.Thread(target=note)
        thread.start()
        thread.join()
    ids.unfollow()
    assert [ids(handle, time_ns) for handle, time_ns, _ in lives] == [life[2] for life in lives]
    assert ids(12345, 0) == 12345
    ids.meet(handle := lives[-1][0], 99)  # autograd's, say
    assert (ids(handle, lives[-1][1]), ids(handle, perf_counter_ns())) == (lives[-1][2], 99)


def test_a_launch_gets_the_stack_of_its_own_threads_call_around_it():
    calls = [(1, 100, 200, 7), (1, 300, 400, 8), (2, 100, 400, 9)]
    launches = [(1, 0, 150, 10, 1), (1, 0, 250, 10, 2), (1, 0, 295, 20, 3), (3, 0, 150, 10, 4)]
    assert launch_sites(launches, calls) == [(150, 1, 7), (295, 3, 8)]


def test_a_run_on_another_kind_of_device_is_known_for_one():
    assert devices.product_names(["cpu", "meta", "mps"]) == {"mps:0": "MPS"}
