"""Steps are found in real programs with no change to them."""

import textwrap

import pytest
from harness import assert_scheduled

import torchblame
from torchblame.store.reader import read_process

pytestmark = pytest.mark.preloaded

HEAD = """
import time, torch
from torch import nn
from torch.utils.data import DataLoader
model, other = nn.Linear(4, 4), nn.Linear(4, 4)
data = torch.ones(16, 4)
counter = torch.zeros(1)
"""


def record(project, body, *flags):
    return project.record(HEAD + textwrap.dedent(body), *flags)


def test_accumulation_two_optimizers_and_validation(either):
    report = record(
        either,
        """
        class Wrapped(torch.optim.SGD):
            def step(self):
                super().step()

        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 5

            def __getitem__(self, index):
                time.sleep(0.03)  # validation data
                return data[0]

        first, second = torch.optim.SGD(model.parameters()), Wrapped(other.parameters())
        time.sleep(0.3)  # start-up
        for epoch in range(2):
            for index, batch in enumerate(DataLoader(data)):
                other(model(batch)).sum().backward()
                counter.neg_()  # each batch
                if index % 4 == 3:
                    first.step()
                    second.step()
            for batch in DataLoader(Slow()):
                with torch.no_grad():
                    model(batch)  # validation
        """,
        "--all-steps",
    )
    assert (report["steps"]["seen"], report["steps"]["recorded"]) == (8, 8)
    assert report.line("each batch")["ops"] == 32
    for marker in ("validation", "validation data", "start-up"):
        assert report.per_step(marker, "total_ms") == 0
    validation = either.report("--stage", "validate")
    assert validation["steps"]["seen"] == 10
    assert 27 < validation.per_step("validation data", "python_ms") < 90


def test_steps_between_windows_keep_their_times_and_a_twice_hooked_step_counts_once(project):
    report = record(
        project,
        """
        torch.optim.SGD(other.parameters())
        hooked = torch.optim.SGD.step
        torch.optim.SGD.step = lambda self: hooked(self)  # torch hooks this one as well
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(80):
            time.sleep(0.5 if step == 40 else 0.001)
            counter.neg_()  # each step
            optimizer.step()
        """,
    )
    steps = torchblame.load(project.out).steps
    assert steps["step"].to_list() == list(range(80))
    recorded = steps.filter("recorded")["step"].to_list()
    assert_scheduled(recorded, 80)
    assert report.line("each step")["ops"] == len(recorded)
    assert steps["total_ms"][40] >= 500
    assert steps["total_ms"][7:].median() < 100
    [process] = project.out.iterdir()
    tables = read_process(process).tables
    assert tables["step_memory"]["time_ns"] == tables["steps"]["end_ns"]


def test_batches_are_the_steps_of_inference(either):
    report = record(
        either,
        """
        with torch.no_grad():
            for batch in DataLoader(data):
                model(batch)  # model
        """,
    )
    assert (report["steps"]["seen"], report["steps"]["recorded"]) == (16, 5)
    assert report.line("model")["ops"] == 5


def test_calls_of_the_outermost_module_are_the_steps_of_a_bare_loop(either):
    report = record(
        either,
        """
        net = nn.Sequential(model, other)
        with torch.inference_mode():
            for _ in range(12):
                net(data)  # model
        """,
    )
    assert report["steps"]["seen"] == 12
    assert report.per_step("model", "ops") == 2


def test_otherwise_the_whole_run_is_one_step(either):
    report = record(
        either, "for _ in range(10):\n    data @ data.T  # product\ntime.sleep(0.1)  # nap"
    )
    assert (report["steps"]["seen"], report["steps"]["recorded"]) == (1, 1)
    assert report.line("product")["ops"] == 20
    assert 80 < report.line("nap")["python_ms"] < 400


LOOP = """
optimizer = torch.optim.SGD(model.parameters())
for step in range({steps}):
    counter.neg_()  # once a step
    model(data).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("steps", "flags", "recorded"),
    [
        (2, [], 2),
        (20, ["--schedule", "skip_first=3,wait=1,warmup=1,active=2,repeat=3"], 6),
    ],
)
def test_counts_equal_the_steps_listed_as_recorded(either, steps, flags, recorded):
    report = record(either, LOOP.format(steps=steps), *flags)
    assert (report["steps"]["seen"], report["steps"]["recorded"]) == (steps, recorded)
    assert report.line("once a step")["ops"] == recorded
    assert report.module("")["calls"] == recorded


def test_counts_equal_the_steps_of_all_the_default_schedules_windows(either):
    report = record(either, LOOP.format(steps=307))
    recorded = torchblame.load(either.out).steps.filter("recorded")["step"].to_list()
    assert_scheduled(recorded, 307)
    assert (report["steps"]["seen"], report["steps"]["recorded"]) == (307, len(recorded))
    assert report.line("once a step")["ops"] == report.module("")["calls"] == len(recorded)


def test_a_schedule_that_is_never_reached_says_so_and_keeps_what_there_is(project):
    report = record(project, LOOP.format(steps=4), "--schedule", "wait=50,active=2")
    assert "schedule-unfinished" in report.ids("warnings")
    assert report.line("once a step")["ops"] == report["steps"]["recorded"] > 0
