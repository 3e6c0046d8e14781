"""One program with a known cost in each part of its run, which it measures itself."""

import json
import os

import pytest
from harness import Project, line_of

import torchblame

PROGRAM = """\
import time
began = time.perf_counter()
time.sleep(0.3)  # before torch
import json, runpy, torch
from torch.utils.data import DataLoader

truth = {}
def timed(name, work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    truth[name] = truth.get(name, 0) + 1000 * (time.perf_counter() - start)
def rollout():
    time.sleep(0.4)  # rollout
def validate():
    time.sleep(0.04)  # validate

save = runpy.run_path("sav\\udce9.py")["save"]
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
loader = DataLoader(torch.ones(20, 4))
held_out = DataLoader(torch.ones(5, 4))
for epoch in range(2):
    for index, batch in enumerate(loader):
        if (epoch, index) == (1, 10):
            timed("rollout", rollout)
        (weight * batch).sum().backward()
        optimizer.step()
    with torch.no_grad():
        for batch in held_out:
            timed("validate", validate)
    timed("save", save)
print(json.dumps(truth | {"all": 1000 * (time.perf_counter() - began)}))
"""
SAVING = "import time\ndef save():\n    time.sleep(0.3)  # a slow disk\n"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("run"), recorder)
    project.write(SAVING, os.fsdecode(b"sav\xe9.py"))
    report = project.record(PROGRAM)
    return torchblame.load(project.out).budget, json.loads(report.process.stdout), report


def line_in(lines, marker):
    return lines.filter(line=line_of(PROGRAM, marker), function=marker).row(0, named=True)


def test_the_parts_add_up_to_the_wall_time(recorded):
    budget, truth, _ = recorded
    names = ["start-up", "train", "validate", "between stages", "exit", "torchblame"]
    assert budget.parts["name"].to_list() == names
    assert budget.parts["total_ms"].sum() == pytest.approx(budget.total_ms)
    assert budget.lines["total_ms"].sum() == pytest.approx(budget.total_ms)
    # The program's own clock misses its compilation and Python's exit handlers.
    assert truth["all"] <= budget.total_ms < truth["all"] + 1000


def test_start_up_has_lines_from_before_torch_is_imported(recorded):
    start_up = recorded[0].part_lines.filter(part="start-up")
    costs = dict(start_up.select("source", "total_ms").iter_rows())
    assert costs["time.sleep(0.3)  # before torch"] == pytest.approx(300, abs=100)
    assert costs["import json, runpy, torch"] > 100


@pytest.mark.parametrize("marker, part", [("rollout", "train"), ("validate", "validate")])
def test_a_line_has_its_time_and_its_part(recorded, marker, part):
    budget, truth, _ = recorded
    line = line_in(budget.lines, marker)
    assert (line["part"], line["total_ms"]) == (part, pytest.approx(truth[marker], rel=0.25))


def test_a_file_that_only_the_pulse_saw_has_its_source_whatever_its_name(recorded):
    budget, truth, _ = recorded
    saves = budget.part_lines.filter(source="time.sleep(0.3)  # a slow disk")
    assert sorted(saves["part"]) == ["between stages", "exit"]
    assert saves["total_ms"].sum() == pytest.approx(truth["save"], rel=0.25)


def test_a_long_step_that_was_not_recorded_has_its_line(recorded):
    budget, truth, _ = recorded
    stretch = budget.long_steps.filter(stage="train", step=30)["stretch"].item()
    line = line_in(budget.stretch_lines.filter(stretch=stretch), "rollout")
    assert line["total_ms"] == pytest.approx(truth["rollout"], rel=0.25)


def test_a_finished_run_has_its_memory_and_budget_and_no_heartbeat(recorded):
    budget, _, report = recorded
    assert budget.resident["resident_bytes"].min() > 50 << 20
    assert report["budget"]["total_ms"] == pytest.approx(budget.total_ms, abs=0.01)
    assert "Whole run" in report.process.stderr
    assert not list(report.project.out.rglob("heartbeat*"))
