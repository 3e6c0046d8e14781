"""Live recording on a real CUDA or ROCm device."""

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]

PROGRAM = """
import torch
from torch import nn
model = nn.Linear(4096, 4096).cuda()
big, small = torch.randn(8192, 4096, device="cuda"), torch.randn(8, 4096, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in range(120):
    heavy = model(big).sum()  # heavy
    light = model(small).sum()  # light
    temporary = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")  # temporary
    del temporary
    (heavy + light).backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROGRAM)


@pytest.mark.parametrize("key", ["device_ms", "device_backward_ms"])
def test_kernels_get_their_line(report, key):
    assert report.line("heavy")[key] > 5 * report.line("light")[key] > 0


def test_nearly_all_kernel_time_has_a_line(report):
    keys = ("device_ms", "device_backward_ms")
    blamed_ms = sum(line[key] or 0 for line in report["lines"] if line["file"] for key in keys)
    assert blamed_ms > 0.95 * sum(kernel["total_ms"] for kernel in report["kernels"])
    assert "device-failed" not in report.ids("warnings")


def test_device_memory_gets_its_line(report):
    assert report.per_step("temporary", "alloc_bytes") == 64 << 20
    memory = report["memory"]["cuda:0"]
    assert memory["reserved_bytes"] >= memory["peak_bytes"] > 64 << 20
    assert memory["parameters_bytes"] == 4 * 4096 * 4097


def test_no_step_is_synchronised(report):
    assert "host-sync" not in report.ids("findings")


def test_a_cpu_run_leaves_cuda_alone(either):
    either.record(
        """
        import os, torch
        w = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0)
        for step in range(10):
            w.sum().backward()
            optimizer.step()
        assert not torch.cuda.is_initialized()
        if os.fork() == 0:  # the driver refuses a child whose parent has touched it
            os._exit(int(torch.ones(1, device="cuda").item() != 1))
        assert os.wait()[1] == 0
        """
    )


def test_a_graph_replay_goes_to_the_replay_call(either):
    report = either.record(
        """
        import torch
        x = torch.randn(2048, 2048, device="cuda")
        x @ x
        graph, w = torch.cuda.CUDAGraph(), torch.ones(1, requires_grad=True)
        with torch.cuda.graph(graph):
            x @ x
        optimizer = torch.optim.SGD([w], lr=0)
        for step in range(120):
            graph.replay()  # replay
            w.sum().backward()
            optimizer.step()
        """
    )
    assert report.line("replay")["device_ms"] > 0


def test_the_programs_own_profiler_keeps_its_kernels(either):
    either.record(
        """
        import torch
        w = torch.ones(512, 512, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0)
        for step in range(6):
            with torch.profiler.profile() as theirs:
                (w @ w).sum().backward()
            assert any(event.device_type.name == "CUDA" for event in theirs.events())
            optimizer.step()
        """
    )


def test_nvtx_does_not_disturb_the_recording(either):
    report = either.record(PROGRAM, "--nvtx")
    assert "nvtx-unavailable" not in report.ids("warnings")
    assert report.line("heavy")["op_ms"] > 0
