"""Whatever launches a kernel, it gets that line and that module."""

import pytest
from harness import strict_json

from torchblame.store.reader import read_process
from torchblame.store.schema import KernelKind, WaitKind

# So these also show that a forked process's launches are those of its own main thread.
pytestmark = pytest.mark.preloaded

PROGRAM = """
import os, torch
from torch import nn
MS = int(os.environ["MS"])

class Extension(nn.Module):
    def forward(self, x):
        torch.cuda._sleep(2 * MS)  # extension
        torch.cuda._sleep(MS)  # next extension
        return x

model = nn.Sequential(nn.Linear(8192, 1024), Extension()).cuda()
big, small = torch.randn(8192, 8192, device="cuda"), torch.randn(8, 8192, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0)
graph, side, host = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.ones(1 << 20).pin_memory()
with torch.cuda.graph(graph):
    torch.cuda._sleep(4 * MS)
for step in range(9):
    heavy = model(big).sum()  # heavy
    light = model[0](small).sum()  # light
    graph.replay()  # replay
    with torch.cuda.stream(side):
        copied = host.to("cuda", non_blocking=True)  # copy
    torch.cuda.current_stream().wait_stream(side)
    (heavy + light).backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROGRAM)


@pytest.mark.parametrize("key", ["device_ms", "device_backward_ms"])
def test_an_operators_kernels_get_its_line_forward_and_backward(report, key):
    assert report.line("heavy")[key] > 5 * report.line("light")[key] > 0


@pytest.mark.parametrize("key", ["device_ms", "device_backward_ms"])
def test_a_product_takes_its_known_time(simulator, report, key):
    product_ms = 2 * 8192 * 8192 * 1024 / 20e9
    assert report.per_step("heavy", key) == pytest.approx(product_ms, rel=0.05)


def test_a_products_rate_is_the_known_one(simulator, report):
    assert report.named("ops", "aten::mm")["flops_per_s"] == pytest.approx(20e12, rel=0.05)
    heavy = report["roofline"]["lines"][0]
    assert heavy["line"] == report.line("heavy")["line"]
    assert heavy["flops_per_s"] == pytest.approx(20e12, rel=0.05)


@pytest.mark.parametrize(("marker", "ms"), [("extension", 2), ("next extension", 1), ("replay", 4)])
def test_a_launch_outside_any_operator_gets_its_exact_line(report, marker, ms):
    assert report.per_step(marker, "device_ms") == pytest.approx(ms, rel=0.05)


def test_and_its_module(report):
    per_step = report.module("1")["device_ms"] / report["steps"]["recorded"]
    assert per_step == pytest.approx(3, rel=0.05)


def test_all_kernel_time_has_a_line(report):
    keys = ("device_ms", "device_backward_ms")
    blamed_ms = sum(line[key] or 0 for line in report["lines"] if line["file"] for key in keys)
    kernels_ms = sum(kernel["total_ms"] for kernel in report["kernels"])
    assert blamed_ms == pytest.approx(kernels_ms + report.line("copy")["device_ms"], rel=0.001)
    assert report.ids("warnings") == []
    assert "host-sync" not in report.ids("findings")


def test_copies_have_sizes_and_waits_have_streams(report, recorder):
    [folder] = report.project.out.glob("**/main-*")
    process = read_process(folder)
    kernels, waits = (process.tables[name].to_pylist() for name in ("kernels", "waits"))
    copies = [row for row in kernels if row["kind"] == KernelKind.COPY and row["bytes"] == 4 << 20]
    [side] = {row["stream"] for row in copies}
    for_copies = [row["kind"] for row in waits if row["event_stream"] == side]
    # The native recorder begins only after the step in which the device is first used.
    # The tracer runs on for a step if the device is behind when the window ends.
    assert len(copies) in {"native": (6, 7), "portable": (7, 8)}[recorder]
    assert for_copies == [WaitKind.STREAM_FOR_EVENT] * len(copies)
    assert list(process.meta.devices) == ["cuda:0"]


def test_a_triton_kernel_gets_the_line_that_calls_it(either):
    pytest.importorskip("triton")
    report = either.record(
        """
        import torch, triton, triton.language as tl

        @triton.jit
        def fill(pointer):
            tl.store(pointer, 1.0)

        w, out = torch.ones(1, device="cuda", requires_grad=True), torch.ones(1, device="cuda")
        optimizer = torch.optim.SGD([w], lr=0)
        for step in range(8):
            fill[(400_000,)](out)  # large
            fill[(1,)](out)  # small
            w.sum().backward()
            optimizer.step()
        """,
        env={"TRITON_CACHE_DIR": str(either.folder.parent / "triton")},
    )
    large, small = (report.line(marker)["device_ms"] for marker in ("large", "small"))
    assert large > 20 * small > 0
    assert large + small == pytest.approx(report.named("kernels", "fill")["total_ms"], rel=0.001)


def test_the_programs_own_profiler_keeps_its_kernels(either):
    report = either.record(
        """
        import json, torch
        w = torch.ones(512, 512, device="cuda", requires_grad=True)
        optimizer, counts = torch.optim.SGD([w], lr=0), []
        for step in range(10):
            if step in (4, 7):  # inside our window, and just after it
                with torch.profiler.profile() as theirs:
                    w @ w
                counts.append(sum(event.device_type.name == "CUDA" for event in theirs.events()))
            (w @ w).sum().backward()  # product
            optimizer.step()
        print(json.dumps(counts))
        """
    )
    assert strict_json(report.process.stdout) == [1, 1]
    assert report.ids("warnings").count("other-profiler") == 1
    assert report.line("product")["device_ms"] > 0


def test_under_nvtx_the_tracer_is_left_to_nsight(project):
    report = project.record(PROGRAM, "--nvtx")
    assert "nvtx-unavailable" not in report.ids("warnings")
    assert report.line("heavy")["op_ms"] > 0
    assert report.line("heavy")["device_ms"] is None
