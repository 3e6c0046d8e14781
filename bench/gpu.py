"""The cost of a step on a GPU, recorded or not, beside torch.profiler without stacks.

With no GPU it uses the simulated one, which shows our own cost on the host, but not CUPTI's.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time

import numpy as np
import torch
from torch import nn

import torchblame
from bench.common import ROOT, print_table
from bench.overhead import quotient

ROUNDS, WARMUP, STEPS = 7, 7, 10  # the first 7 steps have shapes too
# By then the default's first window has been written, and its second is still to come.
LONGER_WARMUP = {"unrecorded": 30}
SIMULATOR = ROOT / "build/simulator/libcuda.so.1"


def transformer(width, length):
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(16, length, width).cuda()

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def median_step_s(step, profiler, warmup=WARMUP):
    """The device is drained around each step, so that its time counts."""
    times = []
    with profiler:
        for _ in range(warmup + STEPS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return statistics.median(times[warmup:])


def compare(step, folder):
    def ours(schedule="all", **options):
        return lambda: torchblame.profile(folder, schedule=schedule, recorder="native", **options)

    ways = {
        "unrecorded": ours(None),
        "recorded": ours(),
        "recorded, no kernels": ours(device=False),
        "torch.profiler": torch.profiler.profile,
        # CUPTI stays attached once it has been used.
        "afterwards": contextlib.nullcontext,
    }
    untouched = [median_step_s(step, contextlib.nullcontext()) for _ in range(ROUNDS)]
    rounds = [
        {
            name: median_step_s(step, make(), LONGER_WARMUP.get(name, WARMUP))
            for name, make in ways.items()
        }
        for _ in range(ROUNDS)
    ]
    base = statistics.median(untouched)
    times = {name: np.array([one[name] for one in rounds]) for name in ways}
    ratios = {name: np.median(own) / base for name, own in times.items()}
    ours, theirs = (times[name] / times["afterwards"] for name in ("recorded", "torch.profiler"))
    return base, ratios, quotient(ours, theirs)


def main():
    if not torch.cuda.is_available():
        if torch.cuda._is_compiled() and SIMULATOR.exists() and "LD_PRELOAD" not in os.environ:
            command = [sys.executable, "-m", "bench.gpu"]
            os.execve(sys.executable, command, {**os.environ, "LD_PRELOAD": str(SIMULATOR)})
        print("bench.gpu: skipped, since it needs torch's CUDA build. Run `make bench-gpu`.")
        return
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, size in [("host-bound", (64, 16)), ("device-bound", (1024, 128))]:
            base, ratios, share = compare(transformer(*size), folder)
            rows.append([name, f"{base * 1e3:.2f}", *(f"{r:.2f}" for r in ratios.values()), share])
    header = ["transformer", "step ms", *ratios, "added ÷ torch.profiler's (target: below 1)"]
    print_table(f"Step time over unprofiled, on {torch.cuda.get_device_name()}", header, rows)


if __name__ == "__main__":
    main()
