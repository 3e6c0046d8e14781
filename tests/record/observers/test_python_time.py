"""Time outside operators, on the main thread and on others."""

import json

import pytest

pytestmark = pytest.mark.preloaded

PROGRAM = """
import json, os, queue, threading, time
jobs, results = queue.Queue(), queue.Queue()

def serve():
    while (job := jobs.get()) is not None:
        results.put(job())

threading.Thread(target=serve, name="early").start()
import numpy, torch

def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: sum(range(2000))  # spin

def numbers():
    while True:
        time.sleep(0.005)  # generator
        yield 1

def early():
    return torch.mm(w, w).sum()  # early thread

def late():
    torch.mm(w, w)  # late thread
    time.sleep(0.01)  # late sleep

w = torch.randn(200, 200, requires_grad=True)
tiny, values, stream = torch.ones(1), numpy.random.rand(1_000_000), numbers()
optimizer = torch.optim.SGD([w], lr=0)
laps, step_ms = [], {}

def lap(name):
    laps.append(time.perf_counter())
    if step >= 2:
        step_ms[name] = step_ms.get(name, 0) + 1000 * (laps[-1] - laps[-2]) / 10

for step in range(12):
    lap("the rest")
    time.sleep(0.02)  # sleep
    lap("sleep")
    spin(0.02)  # calls spin
    lap("spin")
    numpy.sort(values)  # numpy
    lap("numpy")
    next(stream)
    lap("generator")
    for _ in range(100):
        tiny + tiny  # tiny
        end = time.perf_counter() + 0.0002
        while time.perf_counter() < end: sum(range(2000))  # between operators
    lap("between operators")
    jobs.put(early)
    loss = results.get()
    for _ in range(3):  # each may take the addresses of the one before
        thread = threading.Thread(target=late, name="late")
        thread.start()
        thread.join()
    lap("late threads")
    loss.backward()
    optimizer.step()
jobs.put(None)
print(json.dumps(step_ms))
"""
SCHEDULE = ("--schedule", "warmup=2,active=10")


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROGRAM, *SCHEDULE)


def measured_ms(report, marker):
    """By the program's own clock, so with whatever a busy machine has added."""
    return json.loads(report.process.stdout)[marker]


@pytest.mark.parametrize(
    ("marker", "planted_ms"),
    [("sleep", 20), ("spin", 20), ("generator", 5), ("between operators", 20)],
)
def test_planted_python_time(report, marker, planted_ms):
    assert 0.5 * planted_ms < report.per_step(marker, "python_ms") < 3 * measured_ms(report, marker)


def test_numpy_time_matches_the_programs_own_clock(report):
    expected_ms = measured_ms(report, "numpy")
    assert report.per_step("numpy", "python_ms") == pytest.approx(expected_ms, rel=0.4)


def test_a_caller_has_inclusive_time_only(report):
    assert report.per_step("calls spin", "python_ms") < 5
    assert report.line("calls spin")["inclusive_ms"] >= report.line("spin")["total_ms"] > 10 * 15


def test_the_main_threads_lines_add_up_to_the_step(report):
    thread = report.line("sleep")["thread"]
    total_ms = sum(line["total_ms"] or 0 for line in report["lines"] if line["thread"] == thread)
    assert total_ms == pytest.approx(report["steps"]["recorded_ms"], rel=0.05)


def test_the_main_thread_of_a_forked_process_has_its_name(report):
    assert report.line("sleep")["thread"] == "MainThread"


def test_threads_started_before_and_during_recording(report):
    if report["recorder"] == "portable" and "threads-not-covered" in report.ids("warnings"):
        pytest.skip("declared as not covered")
    assert report.per_step("early thread", "ops") == 2
    assert report.per_step("early thread", "backward_ms") > 0  # which ran on the main thread
    assert report.per_step("late thread", "ops") == 3
    assert 15 < report.per_step("late sleep", "python_ms") < 2 * measured_ms(report, "late threads")
    assert report.line("early thread")["thread"] == "early"
    assert [row["thread"] for row in report.rows("late thread")] == ["late"]


def test_the_sampler_works_where_process_vm_readv_is_forbidden(project):
    options = {"env": {"TORCHBLAME_SAMPLER": "pipe"}}
    report = project.record(PROGRAM, *SCHEDULE, **options)
    assert 10 < report.per_step("spin", "python_ms") < 3 * measured_ms(report, "spin")
