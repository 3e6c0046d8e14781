"""What leaving it on costs: `python -m bench.long_run [--steps N] [--seconds S] [ROW…]`.

A profiled and an unprofiled fork of one process take turns on one core, a step each, so that both
meet the same noise. Two processes still differ by a percent through where their memory happens to
lie, and whether malloc gives it back after each step. So both draw that anew for each block of
steps. Some luck stays with a process for good, so each row has several runs, and its interval is
the wider of two: from the spread between blocks, and between runs. malloc keeps its defaults.

The clock runs on while a twin waits, so what torchblame does by the clock comes twice as often for
each step as in a real run.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np

import torchblame
from bench import workloads
from bench.common import print_table
from torchblame.store.reader import read_process

BLOCK = 10
STUDENTS_T = (12.7, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31)  # for 95%, from two runs on
# The workload, the options of `torchblame.profile`, and the row's share of the time.
ROWS = {
    "lstm": ("lstm", {}, 4),
    "noise": ("lstm", None, 2),  # neither twin is profiled
    "transformer": ("transformer", {}, 10),
}
ON_REQUEST = {
    "transformer-noise": ("transformer", None, 8),
    "transformer-no-memory": ("transformer", {"memory": False}, 8),
    "lstm-portable": ("lstm", {"recorder": "portable"}, 3),
}


class HeapShuffle:
    def __init__(self):
        self._libc = libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        self._chance, self._pads = random.Random(), []

    def __call__(self):
        """Moves the gaps that a step's tensors fall into, and has the kernel back them anew."""
        sizes = [int(2 ** self._chance.uniform(5, 17)) for _ in range(64)]
        former, self._pads = self._pads, list(map(self._libc.malloc, sizes))
        for pad in former:
            self._libc.free(pad)
        self._libc.malloc_trim(0)


def twin(step, steps, profiler, own_turn, next_turn, results):
    """Sends each step's wall time, and the CPU time of all threads since the step before."""
    shuffle, times = HeapShuffle(), np.zeros((steps, 2))
    for _ in range(3):  # copies the pages that it shares with its parent
        step()
    with profiler:
        step()  # start-up
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread alone
        others = time.process_time() - time.thread_time()
        for number in range(steps):
            own_turn.acquire()
            if number % BLOCK == 0:
                shuffle()
            cpu, start = time.thread_time(), time.perf_counter()
            step()
            wall, cpu = time.perf_counter() - start, time.thread_time() - cpu
            before, others = others, time.process_time() - time.thread_time()
            times[number] = wall, cpu + others - before
            next_turn.release()
        own_turn.acquire()  # the other's last step is not to meet this one's exit
        next_turn.release()
    results.send(times)


def one_run(step, steps, options):
    """Both twins' times by block, and which steps were observed."""
    forking = multiprocessing.get_context("fork")
    turns, pipes = [forking.Semaphore(0) for _ in range(2)], [forking.Pipe() for _ in range(2)]
    with tempfile.TemporaryDirectory() as out:
        idle = contextlib.nullcontext()
        profilers = [idle, idle if options is None else torchblame.profile(out, **options)]
        twins = [
            forking.Process(
                target=twin,
                args=(step, steps, profilers[n], turns[n], turns[1 - n], pipes[n][1]),
                daemon=True,
            )
            for n in (0, 1)
        ]
        for process in twins:
            process.start()
        turns[1].release()
        while not all(near.poll(1) for near, _ in pipes):
            if any(process.exitcode for process in twins):
                raise SystemExit("a twin has failed")
        plain, ours = (near.recv().reshape(-1, BLOCK, 2).sum(axis=1) for near, _ in pipes)
        for process in twins:
            process.join()
        observed = np.zeros(steps, dtype=bool)
        for meta in Path(out).glob("*/process.json"):
            observed = read_process(meta.parent).tables["steps"]["observed"].to_numpy()[1:]
    return plain, ours, observed.reshape(-1, BLOCK)


def slowdown(name, steps, deadline):
    workload, options, _ = (ROWS | ON_REQUEST)[name]
    step, runs, run_s = workloads.build(workload), [], 0
    for _ in range(10):
        step()
    while not runs or time.monotonic() + run_s < deadline:
        start = time.monotonic()
        runs.append(one_run(step, steps, options))
        run_s = time.monotonic() - start
    plain, ours, observed = map(np.concatenate, zip(*runs, strict=True))
    added, calm = (ours - plain) / plain.mean(axis=0), ~observed.any(axis=1)
    # What a window adds to its block is no noise.
    margins = 1.96 * added[calm].std(axis=0, ddof=1) / len(added) ** 0.5
    by_run = np.array([part.mean(axis=0) for part in np.split(added, len(runs))])
    if len(runs) > 1:
        factor = STUDENTS_T[: len(runs) - 1][-1]
        margins = np.maximum(margins, factor * by_run.std(axis=0, ddof=1) / len(runs) ** 0.5)
    wall, cpu = (f"{m:+.2%} ± {e:.2%}" for m, e in zip(added.mean(axis=0), margins, strict=True))
    each = ", ".join(f"{wall:+.2%}" for wall in by_run[:, 0])
    return [
        name,
        f"{plain[:, 0].mean() / BLOCK * 1e3:.1f}",
        wall,
        "0" if options is None else "1%",
        each,
        f"{np.median(added[calm, 0]):+.2%}",
        round(observed.sum() / len(runs)),
        cpu,
    ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS | ON_REQUEST))
    parser.add_argument("--steps", type=int, default=2000, help=f"a multiple of {BLOCK}")
    parser.add_argument("--seconds", type=float, default=1060, help="each row has one run at least")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, torchblame.profile(scratch):
        pass  # loads the recorder before the model is built, as the launcher does
    shares = {name: (ROWS | ON_REQUEST)[name][2] for name in asked.rows or ROWS}
    rows, deadline = [], time.monotonic()
    for name, share in shares.items():
        deadline += asked.seconds * share / sum(shares.values())
        rows.append(slowdown(name, asked.steps, deadline))
    header = [
        *("", "step ms", "wall time, 95% interval", "target", "in each run"),
        *("between windows, median", "steps observed", "CPU time, all threads"),
    ]
    print_table(f"{asked.steps:,} steps at the default schedule, against unprofiled", header, rows)


if __name__ == "__main__":
    main()
