"""A program's own profiler, debugger or coverage tool works as it does alone."""

import json
import sys

import pytest
from harness import line_of

pytestmark = pytest.mark.preloaded

HAS_MONITORING = sys.version_info >= (3, 12)

HEAD = """
import sys, torch
w = torch.ones(4, 4, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0)

def step():
    loss = torch.mm(w, w).sum()  # product
    loss.backward()
    optimizer.step()
"""

PROFILERS = (
    HEAD
    + """
import cProfile, json, pstats
from torch.profiler import ProfilerActivity, profile, record_function, schedule
counts = {}

def count(profiler):
    counts["torch"] = {event.key: event.count for event in profiler.key_averages()}

step(), step(), step()
plan = schedule(wait=1, warmup=1, active=2, repeat=1)
with profile(activities=[ProfilerActivity.CPU], schedule=plan, on_trace_ready=count) as theirs:
    for _ in range(4):
        with record_function("theirs"):
            step()
        theirs.step()
step(), step()
with cProfile.Profile() as python_profile:
    step(), step(), step()
stats = pstats.Stats(python_profile).stats
counts["cProfile"] = [row[0] for place, row in stats.items() if place[0] == __file__]
step(), step()
print(json.dumps(counts))
"""
)


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROFILERS, "--all-steps")


def test_torch_profiler_and_cprofile_count_what_they_would_alone(report):
    counts = json.loads(report.process.stdout)
    assert (counts["torch"]["MmBackward0"], counts["torch"]["theirs"]) == (2, 2)
    assert not [name for name in counts["torch"] if "torchblame" in name]
    assert counts["cProfile"] == [3]


def test_recording_goes_on_beside_them_or_says_why_not(report):
    declined = report["recorder"] == "portable"
    assert report.ids("warnings").count("other-profiler") == declined
    assert report["steps"]["seen"] == 14
    assert (
        (8 <= report["steps"]["recorded"] <= 11) if declined else report["steps"]["recorded"] == 14
    )
    assert report.per_step("product", "ops") == 2


def test_starting_inside_a_profiler_that_is_warming_up(either):
    either.write(
        HEAD
        + """
import torchblame
plan = torch.profiler.schedule(wait=0, warmup=2, active=1, repeat=1)
with torch.profiler.profile(schedule=plan) as theirs, torchblame.profile("out", schedule="all"):
    for _ in range(8):
        step()
        theirs.step()
print(sum(event.count for event in theirs.key_averages() if event.key == "MmBackward0"))
"""
    )
    assert either.python("train.py").stdout == "1\n"
    assert either.report().per_step("product", "ops") == 2


def test_a_profiler_started_on_another_thread(either):
    source = """
import threading

def profile():
    with torch.profiler.profile() as theirs:
        w.detach().neg()
    print([event.name for event in theirs.events()].count("aten::neg"))

for number in range(8):
    if number == 3:
        thread = threading.Thread(target=profile)
        thread.start()
        thread.join()
    step()
"""
    report = either.record(HEAD + source, "--all-steps")
    assert report.process.stdout == "1\n"
    assert report["steps"]["recorded"] >= 7
    assert report.per_step("product", "ops") == 2


def test_pdb_stops_steps_and_continues(either):
    source = (
        HEAD + "for number in range(12):\n    if number == 4:\n        breakpoint()\n    step()"
    )
    commands = "break step\ncontinue\nnext\np int(loss.detach())\nclear 1\ncontinue\n"
    report = either.record(source, "--all-steps", input=commands)
    assert "(Pdb) 64\n" in report.process.stdout
    displaced = either.recorder == "portable" and not HAS_MONITORING
    assert ("other-tracer" in report.ids("warnings")) == displaced
    assert report["steps"]["recorded"] == 12 - displaced
    assert report.named("ops", "MmBackward0")["calls"] == 12 - displaced
    assert report.line("product")["backward_ms"] > 0


@pytest.mark.preloaded(False)
def test_coverage_measures_every_line(either):
    coverage = pytest.importorskip("coverage")
    either.write(source := HEAD + "for _ in range(9):\n    step()\nprint()  # last")
    command = ["-m", "coverage", "run", "--include=train.py", "train.py"]
    done = either.torchblame("run", "--out", either.out, *command)
    assert "CoverageWarning" not in done.stderr
    data = coverage.CoverageData(either.folder / ".coverage")
    data.read()
    product = line_of(source, "product")
    expected = {product, product + 1, product + 2, line_of(source, "last")}
    assert expected <= set(data.lines(*data.measured_files()))

    report = either.report()
    assert report.named("ops", "MmBackward0")["calls"] == 5
    if either.recorder == "portable" and not HAS_MONITORING:
        assert "other-tracer" in report.ids("warnings")
    else:
        assert report.line("product")["ops"] == 10
