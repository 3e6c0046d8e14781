"""A workload as a program of its own: `python -m bench.program WORKLOAD STEPS [MODE]`."""

import os
import sys
import time

from bench import workloads


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def plain(step, steps):
    for _ in range(steps):
        step()
    print(time.time(), flush=True)


def under_torch_profiler(step, steps, trace):
    import torch

    with torch.profiler.profile(with_stack=bool(trace), profile_memory=bool(trace)) as profiler:
        for _ in range(steps):
            step()
        last_step = time.time()
    if trace:
        profiler.export_chrome_trace(trace)
    else:
        profiler.key_averages().table()
    print(time.time() - last_step, flush=True)
    os._exit(0)  # freeing its events takes long, and is not being measured


def watching_memory(step, steps):
    for _ in range(20):
        step()
    time.sleep(1)
    before = highest = resident_bytes()
    for number in range(steps):
        step()
        if number % 100 == 0:
            highest = max(highest, resident_bytes())
    print(highest - before)


if __name__ == "__main__":
    name, steps, *mode = sys.argv[1:]
    globals()[mode[0] if mode else "plain"](workloads.build(name), int(steps), *mode[1:])
