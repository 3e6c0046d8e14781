"""What leaving it on costs: `python -m bench.long_run`.

A profiled and an unprofiled process take turns of a few steps, so that both meet the same noise.
Two processes differ by their memory layout alone, so each figure is the median of several pairs
(`PAIRS` in the environment; 3 by default).
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile

from bench.common import ROOT, TORCHBLAME, print_table, run

STEPS, TURN, PAIRS = 2000, 5, int(os.environ.get("PAIRS", 3))
PROGRAM = ["-m", "bench.program"]


def take_turns(commands):
    """Each process's wall time in steps, and CPU time on all threads, after its first turn."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(subprocess.Popen(c, cwd=ROOT, **pipes)) for c in commands]
        readings = {job: [] for job in jobs}
        for number in range(1 + STEPS // TURN):
            for job in jobs[:: 1 if number % 2 else -1]:
                job.stdin.write(b"\n")
                job.stdin.flush()
                readings[job].append([float(word) for word in job.stdout.readline().split()])
    return [(sum(wall for wall, _ in r[1:]), r[-1][1] - r[0][1]) for r in readings.values()]


def slowdown(workload, scratch):
    program = [*PROGRAM, workload, str(TURN), "in_turns"]
    commands = [[sys.executable, *program], [*TORCHBLAME, "run", "--out", scratch, *program]]
    pairs = [take_turns(commands) for _ in range(PAIRS)]
    row = [workload]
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
    with tempfile.TemporaryDirectory() as scratch:
        rows = [slowdown(workload, scratch) for workload in ("lstm", "transformer")]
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
