"""The counting of samples into stretches, on a made-up clock."""

import random

import pytest

from torchblame.record.parts import Step
from torchblame.record.pulse.counts import Counts, StackTree
from torchblame.record.pulse.samples import NO_STACK, Taken
from torchblame.record.pulse.stretches import Stretches
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, TABLES
from torchblame.store.schema.pulse import StretchKind

MS, LOOP = 10**6, 1


class Program:
    """Its stacks are lines of one file, and are stored under their numbers."""

    def __init__(self, tick_ms=10):
        self.rows, self.now = Rows(), 0
        tree = StackTree(lambda parent, file, function, line, module: line)
        tree.add(Taken(stacks=[(NO_STACK, ("train.py", "main", line)) for line in range(10)]))
        self._stretches = Stretches(self.rows, tree, 0, LOOP)
        self._tick, self._samples, self._steps, self._numbers = tick_ms * MS, [], [], {}

    def run(self, ms, line):
        first = self.now - self.now % self._tick + self._tick
        self.now += ms * MS
        ticks = range(first, self.now + 1, self._tick)
        self._samples += [(at, self._tick, LOOP, line) for at in ticks]

    def step(self, *pieces, stage="train", since=None, **flags):
        start = self.now if since is None else since
        for ms, line in pieces:
            self.run(ms, line)
        number = self._numbers[stage] = self._numbers.get(stage, -1) + 1
        flags = dict.fromkeys(("open_start", "warmup", "observed", "recorded"), False) | flags
        step = Step(stage, number, LOOP, start, self.now, "optimizer", device=False, **flags)
        self._steps.append(step)

    def count(self):
        self._stretches.add(self._samples, self._steps, self.now)
        self._samples, self._steps = [], []

    def finish(self):
        self.count()
        self._stretches.finish(self.now)
        return self.stretches()

    def stretches(self):
        found = [dict(zip(TABLES["stretches"], row, strict=True)) for row in self.rows["stretches"]]
        by_id = {stretch["id"]: stretch | {"lines": {}} for stretch in found}
        for number, _, line, total_ns, *_ in self.rows["pulse_counts"]:
            by_id[number]["lines"][line] = total_ns // MS
        return list(by_id.values())


def of_kind(stretches, kind):
    return [stretch for stretch in stretches if stretch["kind"] == kind]


def test_stages_and_the_time_between_them_are_counted_apart():
    program = Program()
    for _ in range(3):
        for _ in range(10):
            program.step((20, 1))
        for _ in range(5):
            program.step((10, 2), stage="validate")
        program.run(300, 3)
    program.step((20, 1))
    sums = {}
    for stretch in program.finish():
        for line, ms in stretch["lines"].items():
            key = stretch["kind"], stretch["stage"], line
            sums[key] = sums.get(key, 0) + ms
    assert sums == {
        (StretchKind.USUAL, "train", 1): 620,
        (StretchKind.USUAL, "validate", 2): 150,
        (StretchKind.BETWEEN, "", 3): 900,
    }


def test_a_long_step_keeps_its_own_counts():
    program = Program()
    for number in range(40):
        program.step((10, 1), (500 if number == 25 else 0, 2))
    [long] = of_kind(program.finish(), StretchKind.LONG)
    assert (long["first_step"], long["steps"], long["usual_ns"]) == (25, 1, 10 * MS)
    assert long["lines"] == {1: 10, 2: 500}


def test_steps_at_a_new_pace_are_not_long():
    program = Program()
    for number in range(60):
        program.step((10 if number < 30 else 200, 1))
    assert not of_kind(program.finish(), StretchKind.LONG)


def test_a_step_that_goes_on_is_written_before_it_ends():
    program = Program()
    program.step((10, 1))
    for _ in range(100):
        program.run(1000, 2)
        program.count()
    written = sum(stretch["lines"].get(2, 0) for stretch in program.stretches())
    assert 65_000 < written <= 70_000


def test_steps_that_are_found_after_their_time_was_written_are_not_counted_twice():
    program = Program()
    program.step((10, 1))
    program.count()
    for _ in range(5):
        program.step((10_000, 2))
    late, program._steps = program._steps, []
    program.count()
    program._steps = late
    assert sum(stretch["steps"] for stretch in program.finish()) == 4


def test_a_month_has_a_few_thousand_stretches_however_many_steps_are_long():
    program = Program(tick_ms=20_000)
    while program.now < 30 * 86_400_000 * MS:
        for number in range(100):
            program.step((60_000 if number % 10 == 5 else 30_000, 1))
        program.count()
    stretches = program.finish()
    assert len(stretches) < 3000
    assert sum(stretch["steps"] for stretch in stretches) == 78_600
    assert sum(stretch["total_ns"] for stretch in stretches) == program.now


@pytest.mark.parametrize("seed", range(20))
def test_every_moment_step_and_sample_is_in_one_stretch(seed):
    chance, program = random.Random(seed), Program()
    program.run(chance.randrange(9000), 0)
    program.count()
    program.step((30, 1), since=0, open_start=True, warmup=True)
    for _ in range(300):
        if chance.random() < 0.05:
            program.run(chance.choice([2, 400, 50_000]), 3)
        if chance.random() < 0.2:
            program.count()
        length, stage = chance.choice([5, 5, 5, 40, 700]), chance.choice(["train"] * 4 + ["test"])
        program.step((length, 1), stage=stage, observed=chance.random() < 0.1)
    program.run(250, 4)
    stretches = program.finish()
    assert sum(stretch["total_ns"] for stretch in stretches) == program.now
    assert sum(stretch["steps"] for stretch in stretches) == 300
    assert sum(sum(s["lines"].values()) for s in stretches) == program.now // (10 * MS) * 10


def test_rare_stacks_fold_into_their_callers_and_keep_their_time():
    tree = StackTree(lambda parent, file, function, line, module: line)
    callers = [(NO_STACK, ("train.py", "main", line)) for line in (0, 1)]
    leaves = [(line % 2, ("lib.py", "work", line)) for line in range(2, 502)]
    tree.add(Taken(stacks=callers + leaves))
    counts = Counts()
    counts.add([(0, 1000, LOOP, 7), *((0, 1, LOOP, stack) for stack in range(2, 502))], {})
    counts.add([(0, 5, thread, 0) for thread in range(100, 130)], {})
    rows = list(counts.rows(tree, LOOP, most=20))
    assert {row[1]: row[2] for row in rows if row[0] == LOOP} == {0: 250, 1: 249, 7: 1001}
    assert [row[2] for row in rows if row[0] == NONE] == [5 * 18]
