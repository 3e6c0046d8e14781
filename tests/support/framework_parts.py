"""What the frameworks' programs share: the same planted costs, so the same checks hold for all."""

import pytest
from harness import line_of, loopback

import torchblame

TRAIN_FETCH_MS, SLOW_MS = 10, 100

# Each batch runs one tanh, and each transfer to the device one cosh.
PARTS = f"""\
import sys, time
import torch
from torch.utils.data import DataLoader, Dataset

class Rows(Dataset):
    def __init__(self, count, slow=False):
        self.count, self.slow = count, slow
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        if self.slow:
            time.sleep({SLOW_MS / 1000})  # slow fetch
        else:
            time.sleep({TRAIN_FETCH_MS / 1000})  # fetch
        return {{"x": torch.ones(256, 256), "labels": torch.ones(1)}}

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heavy = torch.nn.Linear(256, 512)
        self.fail_at, self.calls = None, 0
    def forward(self, x):
        self.calls += 1
        if self.calls == self.fail_at:
            raise KeyError("planted")
        y = self.heavy(x)  # heavy
        return y[..., 0].tanh().mean()

def scene(name):
    print("SCENE", name, file=sys.stderr, flush=True)
"""


def run_scenes(project, source, python, status=0):
    done = project.call(python, project.write(source), env=loopback(), status=status)
    project.said = dict(part.split("\n", 1) for part in done.stderr.split("SCENE ")[1:])
    project.load = lambda name, **options: torchblame.load(project.folder / name, **options)
    return project


def calls(run, op):
    return run.ops.filter(name=op)["calls"].sum()


def cost(run, marker, column="total_ms"):
    rows = run.lines.filter(line=line_of(PARTS, marker))
    return rows.filter(rows["file"].str.ends_with("train.py"))[column].sum()


def check_training(run, steps, batches):
    """Every step was recorded, with its fetches and its backward and with no evaluation."""
    assert (run.stage, run.summary.seen, run.summary.recorded) == ("train", steps, steps)
    assert calls(run, "aten::tanh") == calls(run, "TanhBackward0") == batches
    assert cost(run, "heavy", "backward_ms") > 0
    assert cost(run, "slow fetch") == 0
    phases = dict(run.phases["name", "total_ms"].iter_rows())
    assert phases["data"] >= batches * TRAIN_FETCH_MS
    assert min(phases["forward"], phases["backward"], phases["optimizer"]) > 0
    assert sum(phases.values()) == pytest.approx(run.summary.recorded_ms)


def check_evaluation(run, batches):
    assert run.summary.seen == calls(run, "aten::tanh") == batches
    assert calls(run, "TanhBackward0") == 0
    assert run.phases.filter(name="data")["total_ms"].item() >= batches * SLOW_MS


def check_crash(run, steps):
    assert run.complete and "planted" in run.metas[0].error
    assert run.summary.seen == calls(run, "aten::tanh") == steps
