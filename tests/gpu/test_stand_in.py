"""Live GPU recording, as far as it can be tried without a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Project

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="calls c10 by a mangled name")

PROGRAM = """
import json, os, sys, torch, stand_in as gpu
gpu.by_pthread = os.environ["TORCHBLAME_RECORDER"] == "native"
w = torch.ones(3, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0)
gpu.plug_in(broken="broken" in sys.argv)
for step in range(110):
    y = gpu.Kernel.apply(w)  # kernel
    gpu.free()
    y.sum().backward()
    optimizer.step()
    if step == 20 and "profile" in sys.argv:
        with torch.profiler.profile(profile_memory=True) as theirs:
            gpu.Kernel.apply(w), gpu.free()
        assert max(e.device_memory_usage for e in theirs.events()) == 64 << 20
print(json.dumps(gpu.calls))
"""


def with_stand_in(project):
    """As an installed package, so that its lines are not the blamed ones."""
    source = Path(__file__).with_name("stand_in.py").read_text()
    return {"PYTHONPATH": str(project.write(source, "site-packages/stand_in.py").parent)}


@pytest.fixture(scope="module")
def report(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("run"), recorder)
    return project.record(PROGRAM, args=["profile"], env=with_stand_in(project))


def test_kernels_get_their_line_forward_and_backward(report):
    assert report.named("kernels", "forward_kernel")["calls"] == report["steps"]["recorded"]
    assert report.per_step("kernel", "device_ms") == pytest.approx(1)
    assert report.per_step("kernel", "device_backward_ms") == pytest.approx(3)


def test_only_the_first_window_traces_the_device_and_synchronises_once(report):
    assert report["steps"]["recorded"] > 5
    assert json.loads(report.process.stdout) == {"start": 1, "synchronize": 1}


def test_device_memory_gets_its_line(report):
    memory = report["memory"]["cuda:0"]
    assert (memory["peak_bytes"], memory["reserved_bytes"]) == (64 << 20, 256 << 20)
    assert report.per_step("kernel", "alloc_bytes") == pytest.approx(64 << 20, abs=1000)
    assert not report.line("kernel")["growth_bytes"]
    assert "unknown size" not in report.process.stderr


def test_a_failure_leaves_the_host_profile_and_one_warning(either):
    report = either.record(PROGRAM, args=["broken"], env=with_stand_in(either))
    assert report.ids("warnings").count("device-failed") == 1
    assert report.per_step("kernel", "backward_ms") >= 3
    assert report.line("kernel")["device_ms"] is None


def test_no_device_leaves_the_tracer_alone(project):
    report = project.record(PROGRAM, "--no-device", env=with_stand_in(project))
    assert json.loads(report.process.stdout) == {"start": 0, "synchronize": 0}
    assert report["memory"]["cuda:0"]["peak_bytes"] == 64 << 20


def test_nvtx_without_cuda_says_so_and_records(project):
    source = "import torch\ntorch.ones(1)  # operator"
    report = project.record(source, "--nvtx", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "nvtx-unavailable" in report.ids("warnings")
    assert report.line("operator")["ops"] == 1


NVTX_STUBS = """
#include <torch/csrc/profiler/stubs/base.h>
#include <cstdio>
using namespace torch::profiler::impl;
using Event = ProfilerVoidEventStub;
struct Printing : ProfilerStubs {
  void rangePush(const char* name) const override { dprintf(1, "push %s\\n", name); }
  void rangePop() const override { dprintf(1, "pop\\n"); }
  bool enabled() const override { return true; }
  void record(c10::DeviceIndex*, Event*, int64_t*) const override {}
  float elapsed(const Event*, const Event*) const override { return 0; }
  void mark(const char*) const override {}
  void onEachDevice(std::function<void(int)>) const override {}
  void synchronize() const override {}
};
static int registered = (registerCUDAMethods(new Printing), 0);
"""
NVTX_PROGRAM = """
import ctypes, os, sys, torch, torchblame, stand_in
from torch import nn
ctypes.CDLL("./stubs.so")
stand_in.plug_in()
say = lambda text: os.write(1, f"{text}\\n".encode())
nvtx = torch.cuda.nvtx
nvtx.range_push, nvtx.range_pop = lambda name: say(f"push {name}"), lambda: say("pop")
nvtx.range_start = lambda name: say(f"start {name}") and 7
nvtx.range_end = lambda handle: say(f"end {handle}")
model, x = nn.Sequential(nn.ReLU()), torch.ones(1)
with torchblame.profile("out", emit_nvtx=True), torchblame.region("forward"):
    model(x)
model(x)
assert sys.getprofile() is None and not stand_in.calls["start"]
"""


def test_nvtx_ranges_nest_modules_and_operators_inside_a_region(project):
    import torch

    folder = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        abi,
        f"-I{folder}/include",
        f"-I{sys.prefix}/include",
    ]
    libraries = [f"-L{folder}/lib", f"-L{sys.prefix}/lib", "-ltorch_cpu"]
    command = ["g++", *flags, project.write(NVTX_STUBS, "stubs.cpp"), *libraries, "-ostubs.so"]
    subprocess.run(command, cwd=project.folder, check=True)
    project.write(NVTX_PROGRAM)
    assert project.python("train.py", env=with_stand_in(project)).stdout.splitlines() == [
        "start forward",
        *("push Sequential", "push Sequential.0 (ReLU)", "push aten::relu", "push aten::clamp_min"),
        *["pop"] * 4,
        "end 7",
    ]
