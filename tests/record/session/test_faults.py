"""Whatever goes wrong, training wins, and what was written can be read."""

import json
import random
import shutil
import signal
import subprocess
import time

import pytest
from harness import Project

import torchblame
from torchblame.store.reader import read_process

pytestmark = pytest.mark.preloaded

LOOP = """
import os, signal, sys, time, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
counter = torch.zeros(1)

def step():
    counter.neg_()  # once a step
    loss = model(torch.ones(8)).square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
"""


def test_sigkill_at_fifty_random_moments(project):
    # Forked children, so that torch is imported once; each records into a folder of its own.
    project.write(
        LOOP
        + """
import gc, glob, random, torchblame
with torchblame.profile("loads-the-observer"):
    step()
gc.freeze()  # or each child would search the whole heap for tensors
random.seed(0)
for number in range(50):
    child = os.fork()
    if not child:
        with torchblame.profile(f"killed/{number}", schedule=torchblame.schedule(active=2)):
            while True:
                step()
                time.sleep(0.001)
    logs = f"killed/{number}/*/writes.jsonl"
    while not any("steps" in open(log).read() for log in glob.glob(logs)):
        time.sleep(0.005)
    time.sleep(random.uniform(0.02, 0.1))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
"""
    )
    project.python("train.py")
    recordings = list((project.folder / "killed").iterdir())
    assert len(recordings) == 50
    for recording in recordings:
        [process] = map(read_process, recording.glob("main-*"))
        assert process.tables["steps"].num_rows > 0 and not process.meta.complete
    for recording in recordings[::3]:
        run = torchblame.load(recording)
        [calls] = run.ops.filter(name="aten::neg_")["calls"]
        assert calls == run.summary.recorded > 0
        assert not run.complete
    assert project.report(path=recordings[0])["complete"] is False


@pytest.mark.parametrize(("handler", "status"), [("", -signal.SIGTERM), ("handler", 3)])
def test_sigterm_does_what_it_would_have_done(project, handler, status):
    report = project.record(
        LOOP
        + """
import glob
if sys.argv[1]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
for _ in range(9):
    step()
while not glob.glob("out/*/steps.arrows"):
    time.sleep(0.01)
time.sleep(1.5)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
""",
        args=[handler],
        status=status,
    )
    assert report["complete"] is bool(handler)
    assert report.line("once a step")["ops"] == report["steps"]["recorded"] == 5


FILLING = (
    LOOP
    + """
import resource
losses = []
for number in range(400):
    if number == 20 and sys.argv[1] == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    if number == 20 and sys.argv[1] == "gone":
        os.rename("out", "moved")
        open("out", "w").close()
    losses.append(step())
    time.sleep(0.002)
print(losses)
"""
)


def test_a_full_or_vanished_disk_costs_one_warning(project):
    project.write(FILLING)
    plain = project.python("train.py", "")
    project.preloaded = False  # the summary must not add a second warning
    for fault in ("gone", "full"):
        done = project.torchblame("run", "--out", "out", "--all-steps", "train.py", fault)
        assert done.stdout == plain.stdout
        assert done.stderr.count("[write-failed]") == done.stderr.count("torchblame: warn") == 1
        assert "Traceback" not in done.stderr
        if fault == "gone":
            project.out.unlink()


def test_a_stalled_writer_does_not_hold_up_steps(project):
    project.write(
        LOOP
        + """
import threading, torchblame
from torchblame.store.writer import ProcessWriter

released, write = threading.Event(), ProcessWriter.write
ProcessWriter.write = lambda *arguments: (released.wait(), write(*arguments))
with torchblame.profile("out", schedule=torchblame.schedule(active=2)):
    for _ in range(100):
        step()
        time.sleep(0.002)
    released.set()
"""
    )
    project.python("train.py", timeout=120)
    assert project.report().line("once a step")["ops"] == 100


def test_a_fault_of_ours_ends_the_recording_and_not_the_training(project):
    project.write(
        LOOP
        + """
from torchblame.record.memory.census import Census
from torchblame.record.output.sink import Housekeeper
Housekeeper._GRACE_S = 600  # so the program ends before that thread has written
for number in range(20):
    if number == 5:
        Census.take_in_step = None
    step()
print("trained")
"""
    )
    done = project.torchblame("run", "--out", "out", "train.py")
    assert done.stdout == "trained\n"
    assert done.stderr.count("torchblame: warning [recorder-failed]") == 1
    report = project.report()
    assert (report["complete"], report["steps"]["seen"]) == (False, 5)


def test_an_optimizer_that_cannot_be_hashed_trains_and_is_recorded(project):
    source = LOOP + "type(optimizer).__hash__ = None\nfor _ in range(5):\n    step()\n"
    project.write(source + "print('trained')")
    done = project.torchblame("run", "--out", "out", "--all-steps", "train.py")
    assert done.stdout == "trained\n"
    assert "recorder-failed" not in done.stderr
    assert project.report()["steps"]["seen"] == 5


def test_past_the_size_limit_windows_thin_and_step_times_stay(project):
    source = LOOP + "for _ in range(3000):\n    step()\n    time.sleep(0.001)\n"
    report = project.record(source, "--all-steps", "--max-size", "1KB")
    assert report["steps"]["seen"] == 3000
    assert report.line("once a step")["ops"] == report["steps"]["recorded"] < 2000
    assert "size-limit" in report.ids("warnings")


def test_a_running_job_can_be_read_and_asked_to_capture(either):
    either.write(
        LOOP
        + """
while not os.path.exists("stop"):
    step()
    if os.path.exists("later"):
        counter.abs_()  # later
    time.sleep(0.01)
"""
    )

    def wait_for(condition):
        deadline = time.monotonic() + 200
        while time.monotonic() < deadline:
            if list(either.out.glob("*/steps.arrows")) and condition(report := either.report()):
                return report
            time.sleep(0.3)
        pytest.fail("the job's recording never got there")

    command = [*either.interpreter, "-m", "torchblame", "run", "--out", "out"]
    command += ["--schedule", "warmup=1,active=2,repeat=1"]
    options = {"cwd": either.folder, "env": either.environment(), "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "train.py"], **options) as job:
        try:
            assert wait_for(lambda report: report["steps"]["seen"] > 3)["complete"] is False
            (either.folder / "later").touch()
            either.torchblame("capture", "out", "--steps", "4")
            wait_for(lambda report: report["steps"]["recorded"] == 6)
        finally:
            (either.folder / "stop").touch()
    assert job.returncode == 0
    # It ran in the four captured steps, which count by how many others they stand for.
    weights = torchblame.load(either.out).steps.filter("recorded")["weight"]
    assert len(weights) == 6
    assert either.report().line("later")["ops"] == pytest.approx(weights[2:].sum(), abs=0.51)
    assert "has ended" in either.torchblame("capture", "out", status=2).stderr


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sound"), "native", preloaded=True)
    project.record(LOOP + "for _ in range(300):\n    step()\n")
    return project.out


def test_damage_anywhere_gives_a_partial_report_or_one_message(sound, tmp_path):
    chance = random.Random(0)
    for number, file in enumerate(sorted(sound.glob("*/*")) * 3):
        copy = shutil.copytree(sound, tmp_path / str(number))
        data = bytearray(file.read_bytes())
        place = chance.randrange(len(data))
        if number % 3 == 0:
            del data[place:]
        elif number % 3 == 1:
            data[place] ^= 0x10
        else:
            data.clear()
        (copy / file.relative_to(sound)).write_bytes(data)
        try:
            run = torchblame.load(copy)
        except torchblame.TorchblameError as error:
            assert error.id == "recording-damaged"
        else:
            assert not run.complete or file.name == "process.json", file.name


def test_a_newer_format_is_refused_by_number(sound, project):
    shutil.copytree(sound, project.out)
    [meta] = project.out.glob("*/process.json")
    meta.write_text(json.dumps({"format": 99, "unknown": True}))
    errors = project.torchblame("report", "out", status=2).stderr
    assert "format 99" in errors
    assert "Upgrade" in errors
