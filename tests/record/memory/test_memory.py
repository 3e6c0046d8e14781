"""Planted allocations in real programs."""

import sys

import pytest
from harness import Project, line_of

MIB = 2**20
PARTS = ("parameters", "gradients", "optimizer_state", "activations", "other")

WIDE = 1024
MLP_BYTES = 4 * (2 * WIDE * WIDE + 2 * WIDE)
BATCH_BYTES = 4 * 256 * WIDE
MLP = """
import threading
import torch
from torch import nn

model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024))  # model
optimizer = torch.optim.Adam(model.parameters())
batch = torch.randn(256, 1024)
table = torch.randn(1024, 2048, requires_grad=True)

def aside():
    torch.ones(2**19)  # thread

for step in range(12):
    out = model(batch)  # forward
    flat = out.view(-1)[1:].detach().t()  # views
    torch.ones(16 * 2**20).mul_(2)  # temporary
    loss = out.sum()
    optimizer.zero_grad()
    loss.backward()
    torch.autograd.grad(table[:1].sum(), table)  # slice
    optimizer.step()  # step
    del out, flat
    thread = threading.Thread(target=aside)
    thread.start()
    thread.join()
"""
SPIKE = (
    MLP
    + """\
    if step == 9:
        torch.ones(24 * 2**20)  # spike
"""
)

KEEPS = """
import collections
import torch
from torch import nn

def main():
    model = nn.Linear(256, 256)
    optimizer = torch.optim.Adam(model.parameters())
    losses, outputs, epoch, replay = [], [], [], collections.deque(maxlen=12)
    for step in range(50):
        optimizer.zero_grad()
        out = model(torch.ones(256, 256))  # output
        loss = out.sum()  # loss
        loss.backward()
        optimizer.step()
        losses.append(loss)
        outputs.append(out)
        if step % 20 == 0:
            epoch.clear()
        epoch.append(out.detach() + 1)  # epoch
        replay.append(out.detach() + 2)  # replay
        previous = out.detach() + 3  # previous

main()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Runs each program once for each recorder."""
    reports = {}

    def record(source, recorder):
        if (source, recorder) not in reports:
            project = Project(tmp_path_factory.mktemp("memory"), recorder, preloaded=True)
            reports[source, recorder] = project.record(source)
        return reports[source, recorder]

    return record


@pytest.fixture
def mlp(recorded, recorder):
    return recorded(MLP, recorder)


def test_a_temporary_is_on_its_line_and_views_and_in_place_operators_add_nothing(mlp):
    assert mlp.per_step("temporary", "alloc_bytes") == pytest.approx(64 * MIB, rel=1e-5)
    assert mlp.line("temporary")["peak_bytes"] == pytest.approx(64 * MIB, rel=1e-5)
    assert mlp.per_step("views", "alloc_bytes") == 0


def test_backwards_allocations_are_on_the_forward_line(mlp):
    assert mlp.per_step("slice", "alloc_bytes") == pytest.approx(8 * MIB, rel=0.01)
    # Three outputs, the gradients of the parameters, and those that pass between the layers.
    assert (
        0 <= mlp.per_step("forward", "alloc_bytes") - MLP_BYTES - 5 * BATCH_BYTES <= 2 * BATCH_BYTES
    )


def test_each_part_of_the_peak_equals_the_arithmetic(mlp):
    memory = mlp["memory"]["cpu"]
    assert memory["parameters_bytes"] == memory["gradients_bytes"] == MLP_BYTES
    assert memory["optimizer_state_bytes"] == 2 * MLP_BYTES + 4 * 4
    # ReLU's output, which backward needs, and the model's, beside the temporary.
    assert memory["activations_bytes"] == pytest.approx(2 * BATCH_BYTES + 64 * MIB, abs=16)
    assert memory["other_bytes"] == pytest.approx(BATCH_BYTES + 8 * MIB, abs=16)
    assert sum(memory[f"{part}_bytes"] for part in PARTS) == memory["peak_bytes"]
    assert sum(line["peak_bytes"] or 0 for line in mlp["lines"]) == memory["peak_bytes"]
    assert memory["peak_at"]["line"] == line_of(mlp.source, "temporary")
    assert memory["reserved_bytes"] is None


def test_a_module_holds_its_parameters_their_gradients_and_state_and_its_output(mlp):
    layer = 4 * MLP_BYTES // 2 + 2 * 4
    assert mlp.module("0")["peak_bytes"] == layer
    assert mlp.module("1")["peak_bytes"] == BATCH_BYTES
    assert mlp.module("2")["peak_bytes"] == layer + BATCH_BYTES
    assert mlp.module("")["peak_bytes"] == 2 * layer + 2 * BATCH_BYTES


def test_a_healthy_loop_does_not_grow(mlp):
    assert {line["growth_bytes"] for line in mlp["lines"]} <= {0, None}
    assert mlp.line("step")["growth_bytes"] == 0
    assert "leak" not in mlp.project.screen()


def test_another_threads_memory_is_covered_or_declared(mlp, recorder):
    allocated = [row["alloc_bytes"] for row in mlp.rows("thread")]
    if recorder == "native":
        assert sum(allocated) == 5 * 2 * MIB
    else:
        assert set(allocated) <= {None} or sum(allocated) == 5 * 2 * MIB


def test_a_higher_peak_in_an_unrecorded_step_has_its_line(recorded):
    report = recorded(SPIKE, "native")
    memory, line = report["memory"]["cpu"], line_of(report.source, "spike")
    expected = 4 * MLP_BYTES + BATCH_BYTES + (8 + 96) * MIB
    assert memory["peak_bytes"] == memory["run_peak_bytes"] == pytest.approx(expected, rel=0.001)
    assert (memory["peak_at"]["step"], memory["peak_at"]["line"]) == (10, line)
    assert report.line("spike")["peak_bytes"] == memory["holders"][0]["bytes"] == 96 * MIB
    assert sum(row["peak_bytes"] or 0 for row in report["lines"]) == memory["peak_bytes"]
    assert memory["parameters_bytes"] == MLP_BYTES
    assert memory["gradients_bytes"] == pytest.approx(MLP_BYTES, abs=8 * WIDE)  # biases are small
    assert memory["recorded_peak"]["at"]["line"] == line_of(report.source, "temporary")
    assert f"in step 10 at train.py:{line}" in " ".join(report.project.screen().split())


def test_only_what_is_kept_for_good_grows(recorded):
    report = recorded(KEEPS, "native")
    growth = {
        line["line"]: line["growth_bytes"] for line in report["lines"] if line["growth_bytes"]
    }
    assert growth == {line_of(report.source, "loss"): 4, line_of(report.source, "output"): MIB // 4}
    assert "+256 KiB a step" in report.project.screen()


TOTALS = """
import contextlib, sys
import torch
from torch import nn

model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.LayerNorm(62), nn.GELU(), nn.Linear(62, 300))
optimizer = torch.optim.AdamW(model.parameters())

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 8, 64)).square().mean().backward()
        optimizer.step()

if sys.argv[1:]:
    train(2)
    with torch.profiler.profile(profile_memory=True) as profiler:
        train(5)
    events = profiler.profiler.kineto_results.events()
    print(sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]"))
else:
    train(8)
"""


@pytest.mark.preloaded
def test_totals_agree_with_torch_profiler(project):
    report = project.record(TOTALS)
    theirs = int(project.python("train.py", "theirs").stdout)
    assert sum(line["alloc_bytes"] for line in report["lines"]) == theirs


LATE_START = """
import torch, torchblame
from torch import nn
from torch.utils.data import DataLoader

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.ones(2**20).exp()[:256].clone()  # worker

if __name__ == "__main__":
    model, older, kept = nn.Linear(256, 4096), torch.ones(4 * 2**20), []
    with torchblame.profile(out="out", schedule="all"), torch.no_grad():
        for batch in DataLoader(Noise(), 4, num_workers=1, multiprocessing_context="fork"):
            older = None  # frees
            torch.ones(2 * 2**20)  # temporary
            kept.append(model(batch).relu())  # keeps
"""


@pytest.mark.preloaded
def test_a_profile_that_starts_late_counts_older_tensors_on_no_line(project):
    project.write(LATE_START)
    project.python("train.py")
    report = project.report()
    weights = 4 * 257 * 4096
    assert report["memory"]["cpu"]["peak_bytes"] == pytest.approx(weights + 16 * MIB, abs=64)
    assert report["memory"]["cpu"]["parameters_bytes"] == weights
    assert sum(line["peak_bytes"] or 0 for line in report["lines"] if line["file"]) <= 64
    assert min(line["alloc_bytes"] or 0 for line in report["lines"]) == 0
    assert report.per_step("temporary", "alloc_bytes") == pytest.approx(8 * MIB, abs=64)
    assert report.line("keeps")["growth_bytes"] == 4 * 4 * 4096
    assert report.line("worker")["alloc_bytes"] is None
    assert "workers' memory is not covered" in project.screen()


RUNS_OUT = """
import resource
import torch
from torch import nn

model = nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
kept = []
for step in range(40):
    optimizer.zero_grad()
    out = model(torch.ones(512, 512))
    kept.append(out.detach().repeat(2, 1))  # holds
    if step == 20:
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**30, resource.RLIM_INFINITY))
        torch.empty(2**30)  # asks
    out.sum().backward()
    optimizer.step()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_out_of_memory_names_the_step_the_line_and_the_holders(either):
    report = either.record(RUNS_OUT, status=1)
    assert "RuntimeError: [enforce fail" in report.process.stderr
    [failure] = report["memory"]["cpu"]["out_of_memory"]
    assert (failure["step"], failure["line"]) == (20, line_of(report.source, "asks"))
    assert failure["requested_bytes"] == 4 * 2**30
    assert f"train.py:{failure['line']} asked for 4.00 GiB" in report.process.stderr
    assert "batch" in report.process.stderr.partition("asked for")[2].partition("\n\n")[0]
    assert report.line("holds")["growth_bytes"] == 2 * MIB
    if either.recorder == "native":
        holder = failure["holders"][0]
        assert (holder["line"], holder["bytes"]) == (line_of(report.source, "holds"), 21 * 2 * MIB)
        assert (failure["parameters_bytes"], failure["gradients_bytes"]) == (4 * 512 * 513, 0)


@pytest.mark.preloaded
def test_without_memory_nothing_reads_as_zero(project):
    report = project.record(TOTALS, "--no-memory")
    assert report["memory"] is None
    keys = ("alloc_bytes", "peak_bytes", "growth_bytes")
    assert {line[key] for line in report["lines"] for key in keys} == {None}


@pytest.mark.parametrize("case", ["ddp_v100_memory", "h100_bert_stack_memory"])
def test_an_imported_peak_is_the_allocators_own(corpus, case):
    from torchblame.importers.kineto import read_traces
    from torchblame.reading.loading import load

    [path] = (corpus / case).iterdir()
    allocs = read_traces([path])[0].tables["allocs"].to_pydict()
    [gpu] = [memory for name, memory in load([path]).memory.devices.items() if name != "cpu"]
    assert gpu.peak_bytes == max(allocs["total_bytes"]) == gpu.peak.holders["bytes"].sum()
    assert gpu.reserved_bytes == max(allocs["reserved_bytes"])
    assert gpu.peak.parts["parameters"] is None
    assert gpu.leaks.is_empty()
