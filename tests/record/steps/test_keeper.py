"""The keeper of steps, with a fake observer and an injected clock."""

import pytest
from fake_recorder import MS, FakeClock, FakeObserver, Listener

from torchblame.record.parts import Parts
from torchblame.record.rows import Rows
from torchblame.record.steps.keeper import Capture, StepKeeper
from torchblame.record.steps.schedule import Action, Schedule


class Rig:
    def __init__(self, schedule="default", custom=None):
        self.clock, self.rows, self.part, parts = FakeClock(), Rows(), Listener(), Parts()
        self.observer = FakeObserver(self.clock)
        parts.attach(self.part)
        self.keeper = StepKeeper(self.observer, self.rows, parts, self.clock, schedule, custom)
        self.keeper.short_way_until_ns = 2**62
        self.keeper.switch_observer()
        self.short_ways = 0

    def run(self, steps, ms=10):
        for _ in range(steps):
            end_ns = self.clock.wait(ms)
            if self.keeper.close_unobserved(end_ns, "optimizer"):
                self.short_ways += 1
            else:
                self.keeper.close("train", end_ns, "optimizer")
                self.keeper.switch_observer()
        return self

    @property
    def recorded(self):
        return [step.number for step in self.part.steps if step.recorded]

    @property
    def hundreds(self):
        """Those with a later window, counted from 1."""
        return sorted({(number - 7) // 100 + 1 for number in self.recorded[5:]})

    @property
    def notes(self):
        return [id for id, _ in self.rows["notes"]]


def test_the_observer_runs_only_for_the_schedules_windows():
    rig = Rig().run(100)
    assert rig.recorded == [2, 3, 4, 5, 6, 66, 67, 68]
    assert rig.part.events == ["opened", "train", "closed", "opened", "closed"]
    assert rig.short_ways == 100 - 10 - 1  # all but the observed, and the one before a window
    assert list(rig.rows["steps"]) == rig.part.steps
    assert {step.end_ns - step.start_ns for step in rig.part.steps} == {10 * MS}
    assert rig.part.marks == [step.end_ns for step in rig.part.steps]
    windows = [(window.end_ns - window.start_ns) // MS for window in rig.keeper.finished_windows]
    assert windows == [50, 30]


def test_windows_thin_out_while_nothing_changes():
    rig = Rig().run(5000)
    assert rig.hundreds == [1, 4, 16, 32, 48]
    assert len(rig.recorded) == 5 + 5 * 3


def test_a_new_pace_gets_a_window_and_a_lone_spike_does_not():
    assert Rig().run(1000).run(1, ms=900).run(999).run(1000, ms=12).hundreds == [1, 4, 16, 21]


def test_a_pace_that_has_had_a_window_gets_no_other():
    rig = Rig().run(500)
    for _ in range(4):
        rig.run(200, ms=12).run(200)
    assert rig.hundreds == [1, 4, 6, 16]


def test_thinning_starts_over_with_an_extra_window():
    rig = Rig().run(2010)
    rig.keeper.request_window()
    assert rig.run(3000).hundreds == [1, 4, 16, 21, 24, 32, 48]


def test_steps_of_several_lengths_thin_more_slowly_and_keep_the_common_windows():
    rig = Rig()
    for _ in range(500):
        rig.run(9).run(1, ms=50)
    assert rig.hundreds == [*range(1, 16), *range(16, 40, 4), 48]
    assert set(Rig().run(5000).recorded) < set(rig.recorded)


def test_the_users_schedule_is_never_thinned():
    rig = Rig("wait=99,active=1").run(3000)
    assert rig.recorded == list(range(99, 3000, 100))
    assert [step.number for step in rig.part.steps if step.warmup] == [0, 1]
    assert rig.short_ways == 3000 - 2 * 30 - 2


def test_a_subclass_of_a_schedule_is_asked_about_every_step():
    class WithExtra(Schedule):
        def __call__(self, step):
            return Action.RECORD_AND_SAVE if step == 12 else super().__call__(step)

    assert Rig("custom", WithExtra(wait=20, active=2)).run(30).recorded == [12, 20, 21]


def test_an_extra_window_comes_after_the_open_step():
    rig = Rig().run(20)
    assert rig.keeper.request_window(2)
    assert rig.run(20).recorded[5:] == [21, 22]


def test_an_extra_window_is_refused_under_the_users_schedule_and_past_the_size_limit():
    assert not Rig("wait=5,active=1").keeper.request_window()
    rig = Rig().run(20)
    rig.keeper.thin()
    assert not rig.keeper.request_window()
    assert rig.run(50).recorded[5:] == [32, 33, 34, 64, 65, 66]


def test_steps_wait_in_order_for_the_events_that_come_late():
    rig = Rig().run(3)
    rig.part.waiting = True
    rig.run(10)
    assert (len(rig.rows["steps"]), len(rig.keeper.finished_windows)) == (3, 0)
    rig.part.waiting = False
    rig.run(1)
    assert [row.number for row in rig.rows["steps"]] == list(range(14))
    assert len(rig.keeper.finished_windows) == 1


def test_steps_wait_for_an_observer_that_holds_their_events():
    rig = Rig()
    rig.observer.events_are_ready = False
    assert len(rig.run(6).rows["steps"]) == 0
    assert len(rig.run(1).rows["steps"]) == 7


@pytest.mark.parametrize(("mishap", "note"), [("halt", "step-too-large"), ("loss", "events-lost")])
def test_a_step_that_is_not_captured_whole_is_left_out_and_the_next_is_recorded(mishap, note):
    rig = Rig().run(3)
    if mishap == "halt":
        rig.clock.wait(1)
        rig.keeper.halt()
        assert (rig.keeper.capture, rig.observer.on) == (Capture.HALTED, False)
    else:
        rig.observer.loses_events = True
    assert rig.run(7).recorded == [2, 4, 5, 6]
    assert rig.notes == [note]


def test_a_run_with_no_steps_is_one_that_ends_with_the_programs_work():
    rig = Rig()
    end_ns = rig.clock.wait(30)
    rig.keeper.finish(end_ns, rig.clock.wait(500), None)
    [step] = rig.rows["steps"]
    assert (step.found_by, step.recorded, step.end_ns - step.start_ns) == ("run", True, 30 * MS)
    assert rig.part.events == ["opened", "ended", "closed"]


def test_steps_never_overlap():
    rig = Rig().run(3)
    rig.keeper.reopen("validate", rig.clock() - 25 * MS)
    rig.keeper.close("validate", rig.clock() - 5 * MS, "batch")
    rig.keeper.close("validate", rig.clock.wait(4), "batch")
    assert [(step.end_ns - step.start_ns) // MS for step in rig.part.steps] == [10, 10, 10, 4]
