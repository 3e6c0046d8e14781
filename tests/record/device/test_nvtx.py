"""NVTX ranges, with functions that print in place of NVIDIA's."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds a library with g++")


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
import ctypes, os, sys, torch, torchblame
from torch import nn
from torchblame.record.device import devices
ctypes.CDLL("./stubs.so")
torch.cuda._is_compiled = devices._has_driver = lambda: True
say = lambda text: os.write(1, f"{text}\\n".encode())
nvtx = torch.cuda.nvtx
nvtx.range_push, nvtx.range_pop = lambda name: say(f"push {name}"), lambda: say("pop")
nvtx.range_start = lambda name: say(f"start {name}") and 7
nvtx.range_end = lambda handle: say(f"end {handle}")
model, x = nn.Sequential(nn.ReLU()), torch.ones(1)
with torchblame.profile("out", emit_nvtx=True), torchblame.region("forward"):
    model(x)
model(x)
assert sys.getprofile() is None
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
    assert project.python("train.py").stdout.splitlines() == [
        "start forward",
        *("push Sequential", "push Sequential.0 (ReLU)", "push aten::relu", "push aten::clamp_min"),
        *["pop"] * 4,
        "end 7",
    ]
