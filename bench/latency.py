"""How soon the answer comes, and what it weighs: `python -m bench.latency`."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.common import ROOT, TORCHBLAME, folder_bytes, print_table, run

PROGRAM = ["-m", "bench.program"]
STEPS = 200


def seconds_to_our_table(out, steps):
    command = [*TORCHBLAME, "run", "--all-steps", "--out", out, *PROGRAM, "lstm", str(steps)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as job:
        last_step = float(job.stdout.readline())
        printed = max(time.time() for _ in job.stderr)
    return printed - last_step


def seconds(*command):
    start = time.perf_counter()
    run(*command)
    return time.perf_counter() - start


def report_cost(out):
    """Seconds and peak bytes. The child reports for its own child, so the peak is that one's."""
    meter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    peak_kib = int(run(sys.executable, "-c", meter, *TORCHBLAME, "report", out).stdout)
    return time.perf_counter() - start, peak_kib * 1024


def main():
    with tempfile.TemporaryDirectory() as scratch:
        run(*TORCHBLAME, "doctor")
        ours = statistics.median(seconds_to_our_table(f"{scratch}/{n}", STEPS) for n in range(3))
        torch_profiler = [sys.executable, *PROGRAM, "lstm", STEPS, "under_torch_profiler"]
        theirs = float(run(*torch_profiler, "").stdout)
        trace = Path(scratch, "trace.json")
        run(*torch_profiler, trace)
        size, their_size = folder_bytes(f"{scratch}/0"), trace.stat().st_size
        print_table(
            f"{STEPS} LSTM steps, all recorded",
            ["", "torchblame", "torch.profiler", "ratio"],
            [
                ["last step to table", f"{ours:.2f} s", f"{theirs:.1f} s", f"{theirs / ours:.0f}×"],
                [
                    "size, with stacks and memory",
                    f"{size / 1e6:.1f} MB",
                    f"{their_size / 1e6:.0f} MB",
                    f"{their_size / size:.0f}×",
                ],
            ],
        )

        short = [*PROGRAM, "lstm", 10]
        added = [
            seconds(*TORCHBLAME, "run", "--out", f"{scratch}/short{n}", *short)
            - seconds(sys.executable, *short)
            for n in range(9)
        ]
        rows = [["10 LSTM steps, summary included", f"{statistics.median(added):.2f} s"]]
        print_table("What the launcher adds to a short script", ["", "added"], rows)

        large = f"{scratch}/large"
        all_of_it = ["--all-steps", "--max-size", "1GB", "--out", large]
        run(*TORCHBLAME, "run", *all_of_it, *PROGRAM, "lstm", 10 * STEPS)
        costs = {STEPS: report_cost(f"{scratch}/0"), 10 * STEPS: report_cost(large)}
        rows = [[n, f"{took:.1f} s", f"{peak / 1e6:.0f} MB"] for n, (took, peak) in costs.items()]
        print_table("`report` at ten times the size", ["LSTM steps", "time", "peak memory"], rows)


if __name__ == "__main__":
    main()
