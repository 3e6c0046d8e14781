"""`torchblame try` on whole programs. Most have no optimizer, whose import doubles a start."""

import os
import socket
import sys

import pytest
from harness import line_of, strict_json

pytestmark = pytest.mark.usefixtures("namespaces")

RESTARTS = """\
import gc, os, random, time
import torch
from torch.utils.data import DataLoader

class Augmented:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return torch.tensor([index + random.random()])

def open_data(worker):
    time.sleep(0.3)

weight = torch.ones(1, requires_grad=True)
loader = DataLoader(Augmented(), shuffle=True, num_workers=1, worker_init_fn=open_data)  # loader
frozen = gc.get_freeze_count()
for epoch in range(2):
    for x in loader:
        (weight * x).sum().backward()
        weight.grad = None
        torch.save(weight, os.path.abspath("last.pt"))
        time.sleep(0.005)
        if gc.get_freeze_count() > frozen:
            raise RuntimeError("can't stand the cold")
"""


def trials(project, *arguments):
    done = project.torchblame("try", "--json", *arguments)
    return {trial["fix"]: trial for trial in strict_json(done.stdout)["trials"]}


def test_a_gain_is_found_and_patched_after_another_fix_has_crashed(project):
    project.write(RESTARTS)
    (project.folder / "last.pt").write_text("real")
    fixes = [f"--fix={name}" for name in ("gc-freeze", "persistent-workers", "anomaly-off")]
    found = trials(project, *fixes, "--patch", "fix.diff", "train.py")
    assert (project.folder / "last.pt").read_text() == "real"
    assert (found["gc-freeze"]["status"], found["gc-freeze"]["change"]) == ("crashed", None)
    assert found["gc-freeze"]["note"] == "With it: RuntimeError: can't stand the cold"
    assert found["anomaly-off"]["status"] == "already"

    gain = found["persistent-workers"]
    assert (gain["verdict"], gain["steps"], gain["epochs"]) == ("faster", 8, 1)
    assert gain["interval"][0] < gain["change"] < min(gain["interval"][1], -0.4)
    assert gain["before_ms"] > 300 / 8 + 5
    assert gain["losses"] == "different" and "passed its check" in gain["note"]
    assert gain["changes"][0]["line"] == line_of(RESTARTS, "loader")
    project.call("git", "apply", "fix.diff")
    patched = RESTARTS.replace("=open_data)", "=open_data, persistent_workers=True)")
    assert (project.folder / "train.py").read_text() == patched


UNSHARDED = """
import time
import torch
from torch.utils.data import DataLoader, IterableDataset

class Stream(IterableDataset):
    def __iter__(self):
        for index in range(30):
            time.sleep(0.01)
            yield index + torch.rand(1)

weight = torch.ones(1, requires_grad=True)
for x in DataLoader(Stream()):
    (weight * x).sum().backward()
    weight.grad = None
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one worker repeats nothing")
def test_workers_that_repeat_a_stream_are_not_faster(project):
    project.write(UNSHARDED)
    found = trials(project, "--fix", "workers", "--patch", "fix.diff", "train.py")["workers"]
    assert (found["status"], found["verdict"]) == ("changes-data", "unclear")
    assert found["losses"] == "different" and "repeats the samples of Stream" in found["note"]
    assert not (project.folder / "fix.diff").exists()


RANKS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
weight = torch.ones(1, requires_grad=True)
while True:
    (weight * torch.rand(1)).sum().backward()
    dist.all_reduce(weight.grad)
    weight.grad = None
"""


def test_under_torchrun(project):
    project.write(RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    limits = ["--time-limit", "0.1", "--run-time", "0.1"]
    found = trials(project, "--fix", "gc-freeze", *limits, "--", *torchrun, "train.py")["gc-freeze"]
    assert (found["verdict"], found["pairs"], found["losses"]) == ("unclear", 1, "identical")
    assert found["interval"] is None and "time limit" in found["note"]


def test_a_program_whose_data_is_on_a_server_is_refused(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        project.write(f"import socket; socket.create_connection({server.getsockname()})")
        assert "[needs-network]" in project.torchblame("try", "train.py", status=2).stderr
        allowed = project.torchblame("try", "--allow-network", "train.py", status=2)
        assert "[too-few-steps]" in allowed.stderr


@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        ("1 / 0", [], "[program-failed]: without any fix, the program failed: ZeroDivisionError"),
        ("import time; time.sleep(99)", ["--hang-after", "0.5"], "[program-hung]"),
        ("", ["--patch", "train.py"], "[output-is-input]"),
        ("", ["--time-limit", "nan"], "[bad-option]"),
    ],
)
def test_refusals(project, source, arguments, words):
    project.write(source)
    assert words in project.torchblame("try", *arguments, "train.py", status=2).stderr
