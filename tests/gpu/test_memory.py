"""Every byte at a device's peak has a line or a name, or else the figure is null."""

import pytest
from harness import Project, line_of

pytestmark = pytest.mark.preloaded

MIB = 1 << 20

PROGRAM = """
import os, sys, torch
if "pluggable" in sys.argv:
    functions = os.environ["LD_PRELOAD"], "simgpu_allocate", "simgpu_free"
    torch.cuda.change_current_allocator(torch.cuda.memory.CUDAPluggableAllocator(*functions))
model = torch.nn.Linear(1024, 1024, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
data = torch.randn(8192, 1024, device="cuda")  # data
for step in range(80):
    optimizer.zero_grad()
    model(data[:256]).sum().backward()  # model
    size = (64 if step < 30 else 128) << 20
    temporary = torch.empty(size, dtype=torch.uint8, device="cuda")  # temporary
    del temporary
    optimizer.step()  # state
if "ends-high" in sys.argv:
    torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
"""


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROGRAM)


def test_blocks_from_earlier_windows_keep_their_lines_at_a_later_peak(report):
    memory = report["memory"]["cuda:0"]
    assert memory["peak_at"]["step"] > 30
    assert memory["reserved_bytes"] >= memory["peak_bytes"]
    held = {marker: report.line(marker)["peak_bytes"] for marker in ("temporary", "state")}
    assert held == {"temporary": 128 * MIB, "state": 4 * MIB}
    assert (memory["parameters_bytes"], memory["gradients_bytes"]) == (4 * MIB, 4 * MIB)


def test_every_byte_has_a_line(recorder, report):
    on_no_line = sum(row["peak_bytes"] or 0 for row in report["lines"] if not row["file"])
    # The portable recorder's profiler starts only after the program's first use of the device.
    assert on_no_line == (0 if recorder == "native" else 4 * MIB)
    assert report.line("data")["peak_bytes"] == 32 * MIB


def test_cublas_workspace_is_named_and_a_tensor_of_its_size_is_not(simulator, report):
    memory = report["memory"]["cuda:0"]
    assert memory["cublas_workspace_bytes"] == 2 * 8.125 * MIB  # forward's thread, and backward's
    assert memory["other_bytes"] == (128 + 32) * MIB


@pytest.mark.preloaded(False)
def test_under_cuda_malloc_async_the_totals_are_right_and_lines_unknown(simulator, project):
    report = project.record(
        PROGRAM, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, args=["ends-high"]
    )
    memory = report["memory"]["cuda:0"]
    assert memory["peak_bytes"] == pytest.approx((512 + 32 + 3 * 4 + 16.25) * MIB, rel=0.001)
    assert memory["holders"] is None


def test_under_a_pluggable_allocator_memory_is_null(simulator, project):
    report = project.record(PROGRAM, args=["pluggable"])
    memory = report["memory"]["cuda:0"]
    assert (memory["peak_bytes"], memory["run_peak_bytes"], memory["reserved_bytes"]) == (None,) * 3
    assert report.ids("warnings") == []
    assert report.line("model")["device_ms"] > 0


def test_running_out_names_the_device_and_the_line(simulator, project):
    source = """
import torch
kept = torch.empty(1 << 30, dtype=torch.uint8, device="cuda:1")
torch.empty(1 << 40, dtype=torch.uint8, device="cuda:1")  # too much
"""
    [failure] = project.record(source, status=1)["memory"]["cuda:1"]["out_of_memory"]
    assert (failure["line"], failure["requested_bytes"]) == (line_of(source, "too much"), 1 << 40)


WASTEFUL = """
import torch, torchblame

model = torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 1))
optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0)
data = torch.ones(256, 8, device="cuda")

def block(mebibytes):
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")  # block

def train(steps):
    for step in range(steps):
        optimizer.zero_grad()
        model(data).sum().backward()
        optimizer.step()
        yield step

def forget():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

with torchblame.profile(out="evaluates"):
    for step in train(70):
        if step % 30 == 29:
            torch.cat([model(data) for _ in range(100)]).mean().item()  # evaluates
forget()
with torchblame.profile(out="fragments"):
    for step in train(9):
        block(200 + 20 * step)
forget()
with torchblame.profile(out="leaks"):
    history = []
    for step in train(60):
        history.append(block(1))  # keeps
    del history
    block(300)
forget()
with torchblame.profile(out="cycles"):
    for step in train(300):
        cycle = [block(1), [[] for _ in range(10)]]
        cycle.append(cycle)
"""


@pytest.fixture(scope="module")
def wasteful(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("wasteful"), recorder, preloaded=True)
    project.python(project.write(WASTEFUL))
    return project


@pytest.mark.parametrize(
    ("name", "rule", "marker", "mebibytes"),
    [
        ("evaluates", "evaluation-graph", "evaluates", 100),
        ("fragments", "fragmentation", "block", sum(range(200, 360, 20))),
        ("leaks", "memory-leak", "block", 1),
        ("cycles", "reference-cycle", "block", 1),
    ],
)
def test_waste_on_the_device_has_its_line_and_bytes(wasteful, name, rule, marker, mebibytes):
    findings = wasteful.report(path=name)["findings"]
    [found] = [finding for finding in findings if finding["saving_bytes"]]
    assert (found["id"], found["line"]) == (rule, line_of(WASTEFUL, marker))
    assert found["saving_bytes"] == pytest.approx(mebibytes * MIB, rel=0.1)


def test_a_peak_after_the_last_step_counts_and_a_leak_has_its_keeper(wasteful):
    memory = wasteful.report(path="leaks")["memory"]["cuda:0"]
    assert 300 * MIB < memory["peak_bytes"] < 370 * MIB
    assert [leak["kept_line"] for leak in memory["leaks"]] == [line_of(WASTEFUL, "keeps")]
