"""The step finder on an injected clock: each event takes one tick."""

from torchblame.record.steps.finder import StepFinder
from torchblame.record.steps.plan import StepPlan
from torchblame.record.steps.schedule import Action, later_window


class Loop:
    """Events: a capital is an optimizer; a digit fetches from that site, and `e` exhausts it;
    `b` is a backward pass; `(` and `)` are `no_grad`."""

    def __init__(self, events, optimizer_exists=True):
        self.stage, self.start_ns, self.found = "train", 0, []
        self.grad, self.progress, self.optimizer_exists = True, 0, optimizer_exists
        finder, site = StepFinder(self, self), None
        for now, event in enumerate(events, 1):
            if event.isupper():
                finder.updated(event, now, "optimizer")
            elif event.isdigit():
                site = event
                finder.batch_wanted(site, now)
            elif event == "e":
                finder.batches_ended(site, now)
            self.progress += event == "b"
            self.grad = {"(": False, ")": True}.get(event, self.grad)
        finder.finish(len(events) + 1, failed=False)

    def close(self, stage, end_ns, found_by, sound=True):
        self.found.append((stage, self.start_ns, end_ns))
        self.stage, self.start_ns = stage, end_ns

    def reopen(self, stage, start_ns):
        self.stage, self.start_ns = stage, start_ns

    def grad_enabled(self):
        return self.grad

    def may_end(self, now_ns):
        pass

    def edges(self, stage):
        return [(start, end) for name, start, end in self.found if name == stage]


def test_several_optimizers_are_one_step():
    assert Loop("bDbG" * 3).edges("train") == [(0, 4), (4, 8), (8, 12)]


def test_an_optimizer_that_steps_only_sometimes():
    assert len(Loop("DGDDDGDD").edges("train")) == 6


def test_a_replaced_optimizer():
    assert Loop("AAABBB").edges("train") == [(n, n + 1) for n in range(6)]


def test_accumulation_and_prefetched_micro_batches():
    assert Loop("1b1bA" * 2).edges("train") == [(0, 5), (5, 10)]
    assert Loop("111bbbA" * 2).found == [("train", 0, 7), ("train", 7, 14)]


def test_a_new_loader_each_epoch_with_accumulation():
    loop = Loop("1b1bA1b1bA1e2b2bA")
    assert loop.found == [("train", 0, 5), ("train", 5, 10), ("train", 10, 17)]


def test_validation_is_apart_with_or_without_no_grad():
    for events in ("1bA1bA(2.2.2e)1bA", "1bA1bA.2.2.2e.1bA"):
        loop = Loop(events)
        assert loop.edges("train") == [(0, 3), (3, 6), (15, 17)]
        assert loop.edges("validate") == [(8, 10), (10, 12)]


def test_validation_left_by_break():
    loop = Loop("1bA1bA(2.2.)1bA")
    assert loop.edges("validate") == [(8, 10), (10, 13)]
    assert loop.edges("train")[-1] == (13, 15)


def test_a_sanity_check_before_training():
    loop = Loop("(2.2.2e)1bA1bA")
    assert loop.edges("validate") == [(2, 4), (4, 6)]
    assert len(loop.edges("train")) == 2


def test_a_sanity_check_whose_loader_never_ends_does_not_make_it_trainings():
    for sanity in ("(2.2.)", "(2...)"):
        loop = Loop(sanity + "1bA1bA(2.2.)1bA")
        assert loop.edges("validate")[-2:] == [(14, 16), (16, 19)]
        assert loop.edges("train")[1:] == [(9, 12), (19, 21)]


def test_training_batches_fetched_under_no_grad():
    assert Loop("(1)bA" * 3).found == [("train", 0, 5), ("train", 5, 10), ("train", 10, 15)]


def test_two_loaders_zipped_with_no_optimizer():
    loop = Loop("12b12b1e", optimizer_exists=False)
    assert loop.found == [("train", 1, 4), ("train", 4, 7)]


def test_the_default_schedules_places_meet_every_period():
    plan = StepPlan("default", None)
    recorded = [step for step in range(10_007) if plan.advance(False)[0] is not Action.NONE][7:]
    places = [step for first in range(7, 10_007, 100) for step in later_window(first)]
    assert len(recorded) == 24
    assert set(recorded) < set(places)
    for period in (2, 10, 25, 50):
        assert {step % period for step in places} == set(range(period))


def test_a_capture_or_the_size_limit_ends_the_wait_for_a_window():
    plan, recorded = StepPlan("default", None), []
    for step in range(300):
        if step == 10:
            plan.capture(range(20, 22))
        if step == 100:
            plan.thin()
        if plan.advance(False)[0] is not Action.NONE:
            recorded.append(step)
    assert recorded[7:] == [20, 21, 66, 67, 68, 128, 129, 130, 256, 257, 258]


def test_the_first_window_waits_for_compilation():
    plan = StepPlan("default", None)
    actions = [plan.advance(compiled=step < 4)[0] for step in range(12)]
    assert [step for step, action in enumerate(actions) if action.value >= 2] == [4, 5, 6, 7, 8]
