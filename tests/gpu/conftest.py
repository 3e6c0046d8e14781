"""Runs these tests' programs on this machine's GPU, or else on the simulated one."""

import os

import pytest
import torch
from harness import ROOT

SIMULATOR = ROOT / "build/simulator/libcuda.so.1"


@pytest.fixture(scope="module", autouse=True)
def is_simulated():
    """Also tells the programs, in `MS`, what `torch.cuda._sleep` takes for a millisecond."""
    if not torch.cuda._is_compiled():
        pytest.skip("this is torch's CPU build: see `make test-gpu`")
    real = torch.cuda.is_available()
    with pytest.MonkeyPatch.context() as patch:
        if real:
            patch.setenv("MS", str(_cycles_in_a_millisecond()))
        else:
            assert SIMULATOR.exists(), "`make test-gpu` builds the simulator"
            patch.setenv("MS", str(10**6))
            patch.setenv("LD_PRELOAD", str(SIMULATOR), prepend=os.pathsep)
            patch.setenv("TRITON_LIBCUDA_PATH", str(SIMULATOR.parent))
        yield not real


@pytest.fixture(scope="module")
def simulator(is_simulated):
    """For a test that needs its probes, its faults, its known costs or a second device."""
    if not is_simulated:
        pytest.skip("it needs the simulator: run again with CUDA_VISIBLE_DEVICES set to nothing")


def _cycles_in_a_millisecond():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**9)  # the clock speeds up under load
    start.record()
    torch.cuda._sleep(10**9)
    end.record()
    end.synchronize()
    return round(10**9 / start.elapsed_time(end))
