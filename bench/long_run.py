"""What leaving it on costs: `python -m bench.long_run`.

Two processes differ by a few percent through their memory layout alone, so the profiled and the
unprofiled one are forks of one parent. They take turns of a few steps on one core, so that both
meet the same noise. Each figure is the median of several pairs (`PAIRS` in the environment).
"""

import contextlib
import ctypes
import multiprocessing
import os
import statistics
import tempfile
import time

import torchblame
from bench import workloads
from bench.common import TORCHBLAME, print_table, run

STEPS, TURN, PAIRS = 2000, 5, int(os.environ.get("PAIRS", 3))
PROGRAM = ["-m", "bench.program"]


def keep_freed_memory():
    """Whether glibc gives a step's memory back, at up to 2,000 page faults a step, is chance."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def twin(step, profiler, line):
    """After each turn, sends its wall time, and the CPU time of all threads so far."""
    with profiler:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread alone
        while line.recv():
            start = time.perf_counter()
            for _ in range(TURN):
                step()
            line.send((time.perf_counter() - start, time.process_time()))


def take_turns(step, profilers):
    """Each twin's wall time and CPU time, after its first turn, which is start-up."""
    forking, readings, twins = multiprocessing.get_context("fork"), {}, []
    for profiler in profilers:
        line, far_end = forking.Pipe()
        twins.append(forking.Process(target=twin, args=(step, profiler, far_end)))
        twins[-1].start()
        far_end.close()
        readings[line] = []
    for number in range(1 + STEPS // TURN):
        for line in list(readings)[:: 1 if number % 2 else -1]:
            line.send(True)
            readings[line].append(line.recv())
    for line, process in zip(readings, twins, strict=True):
        line.send(False)
        process.join()
    return [(sum(wall for wall, _ in r[1:]), r[-1][1] - r[0][1]) for r in readings.values()]


def slowdown(label, workload, profiler):
    step = workloads.build(workload)
    for _ in range(10):
        step()
    pairs = [take_turns(step, [contextlib.nullcontext(), profiler()]) for _ in range(PAIRS)]
    row = [label]
    for measure in (0, 1):
        changes = sorted(ours[measure] / plain[measure] - 1 for plain, ours in pairs)
        row.append(f"{statistics.median(changes):+.1%} ({changes[0]:+.1%} to {changes[-1]:+.1%})")
    return row


def growth(label, workload, steps, *flags):
    with tempfile.TemporaryDirectory() as out:
        program = [*PROGRAM, workload, steps, "watching_memory"]
        grown = int(run(*TORCHBLAME, "run", "--out", out, *flags, *program).stdout)
    return [label, f"{grown / 1e6:.0f} MB"]


def main():
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        with torchblame.profile(scratch):
            pass  # loads the recorder before the model is built, as the launcher does
        rows = [
            slowdown("LSTM", "lstm", lambda: torchblame.profile(scratch)),
            slowdown("transformer", "transformer", lambda: torchblame.profile(scratch)),
            slowdown("the noise: LSTM, neither profiled", "lstm", contextlib.nullcontext),
        ]
    header = ["", "wall time", "CPU time, all threads"]
    print_table(f"{STEPS:,} steps at the default schedule, against unprofiled", header, rows)
    print_table(
        "Growth of the training process's resident memory",
        ["", "highest"],
        [
            growth("100,000 steps", "linear", 100_000),
            growth("100,000 steps, `--all-steps`", "linear", 100_000, "--all-steps"),
            growth(
                "one step of 10 million operators, `--all-steps`", "tiny", 10_000, "--all-steps"
            ),
        ],
    )


if __name__ == "__main__":
    main()
