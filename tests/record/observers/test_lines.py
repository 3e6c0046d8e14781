"""Known costs on known lines and modules, forward and backward."""

import json

import pytest

pytestmark = pytest.mark.preloaded

PROGRAM = """
import torch
from torch import nn

class Parent(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, x):
        return self.shared(x)  # inside a parent

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.heavy, self.light = nn.Linear(512, 1024), nn.Linear(512, 8)
        self.twice = nn.Linear(512, 512)
        shared = nn.Linear(512, 256)
        self.left, self.right = Parent(shared), Parent(shared)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Identity()) for _ in "ab")

    def forward(self, x):
        total = self.heavy(x).sum()  # heavy
        small = self.light(x)  # light
        for _ in range(3):
            total = total + self.twice(x).sum()  # three calls
        total = total + self.twice(x).sum()  # one call
        total = total + self.left(x).sum() + self.right(x).sum()
        for block in self.blocks:
            small = block(small)
        return total + small.sum()

model = Net()
table = torch.randn(2000, 1000, requires_grad=True)
square = torch.randn(320, 320, requires_grad=True)
tall, short = torch.randn(1536, 320), torch.randn(512, 320)
x = torch.randn(256, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in range(14):
    loss = model(x)  # model
    for row in range(60):
        loss = loss + table[row].sum()  # index
    a = torch.mm(tall, square)  # three parts
    b = torch.mm(short, square)  # one part
    c = torch.mm(  # split
        short,
        square,
    )
    loss = loss + a.sum() + b.sum() + c.sum()
    optimizer.zero_grad()
    loss.backward()  # backward
    optimizer.step()  # step
"""


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROGRAM, "--schedule", "wait=1,warmup=1,active=12")


def test_indexing_in_a_loop_is_cheap_forward_and_the_top_line_backward(report):
    line = report.line("index")
    assert line == max(report["lines"], key=lambda row: row["backward_ms"] or 0)
    assert line["backward_ms"] > 5 * line["op_ms"]
    assert line["ops"] == 12 * 60 * 3
    assert line["source"].strip().startswith("loss = loss + table[row]")


@pytest.mark.parametrize("key", ["op_ms", "backward_ms"])
def test_the_same_operator_at_three_to_one(report, key):
    assert 1.7 < report.line("three parts")[key] / report.line("one part")[key] < 5.5


def test_a_statement_over_several_lines_is_one_call(report):
    split, whole = report.line("split"), report.line("one part")
    assert split["ops"] == whole["ops"] == 12
    assert 0.4 < split["op_ms"] / whole["op_ms"] < 2.5


def test_the_heavy_sibling_gets_the_backward_time(report):
    assert report.line("heavy")["backward_ms"] > 5 * report.line("light")["backward_ms"]
    assert report.module("heavy")["backward_ms"] > 5 * report.module("light")["backward_ms"]


def test_a_module_called_from_two_lines_is_counted_once(report):
    module = report.module("twice")
    three, one = report.line("three calls"), report.line("one call")
    assert module["calls"] == 12 * 4
    assert 1.7 < three["op_ms"] / one["op_ms"] < 5.5
    lines_ms = three["backward_ms"] + one["backward_ms"]
    assert 0.7 * lines_ms < module["backward_ms"] <= lines_ms


def test_a_shared_layer_is_counted_once_and_under_each_parent(report):
    shared, left, right = map(report.module, ["left.shared", "left", "right"])
    assert (shared["calls"], left["calls"], right["calls"]) == (24, 12, 12)
    assert left["backward_ms"] + right["backward_ms"] == pytest.approx(
        shared["backward_ms"], rel=0.02
    )
    assert 0.4 < left["backward_ms"] / right["backward_ms"] < 2.5
    assert report.line("inside a parent")["ops"] == 24


def test_modules_have_their_real_paths_and_exact_calls(report):
    assert report.module("")["class"] == "Net"
    assert report.module("blocks.1.0")["class"] == "Linear"
    assert report.module("blocks.1.1")["calls"] == 12  # it runs no operator


def test_phases_add_up_to_the_step(report):
    phases = {phase["name"]: phase["total_ms"] for phase in report["phases"]}
    assert sum(phases.values()) == pytest.approx(report["steps"]["recorded_ms"], rel=1e-3)
    assert phases["backward"] > phases["forward"] > phases["optimizer"] > 0


def test_lines_add_up_to_the_step(report):
    total_ms = sum(line["total_ms"] or 0 for line in report["lines"])
    assert total_ms == pytest.approx(report["steps"]["recorded_ms"], rel=0.05)


def test_backward_is_not_a_lump_on_the_backward_call(report):
    everything = sum(line["backward_ms"] or 0 for line in report["lines"])
    assert (report.line("backward")["backward_ms"] or 0) < 0.05 * everything


def test_a_caller_includes_its_callees(report):
    callees = sum(report.line(marker)["total_ms"] for marker in ("heavy", "three calls"))
    assert report.line("model")["inclusive_ms"] > callees


def test_the_recording_holds_its_source(report):
    (report.project.folder / "train.py").unlink()
    assert "table[row]" in report.project.report().line("index")["source"]


def test_no_stacks_keeps_operators_and_phases(record_once):
    report = record_once(PROGRAM.replace("range(60)", "range(2)"), "--no-stacks")
    assert not [line for line in report["lines"] if line["file"]]
    assert report.named("ops", "aten::select")["calls"] >= 5 * 2
    assert report.named("phases", "forward")["total_ms"] > 0
    assert report.named("phases", "backward")["total_ms"] > 0


COUNTED = """
import json, sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4),
    nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(64, 5),
)
optimizer = torch.optim.AdamW(model.parameters())
x, y = torch.randn(3, 4, 16), torch.tensor([0, 1, 2])

def step():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()

step(), step()
if sys.argv[1:]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        for _ in range(5):
            step()
    print(json.dumps({event.key: event.count for event in profiler.key_averages()}))
else:
    for _ in range(5):
        step()
"""


def test_operator_counts_agree_with_torch_profiler(either):
    ours = {op["name"]: op["calls"] for op in either.record(COUNTED)["ops"]}
    theirs = json.loads(either.python("train.py", "profile").stdout)
    theirs = {name: calls for name, calls in theirs.items() if "aten::" in name or "Back" in name}
    theirs = {name: calls for name, calls in theirs.items() if "evaluate_function" not in name}
    assert len(theirs) > 60
    assert {name: ours.get(name) for name in theirs} == theirs
