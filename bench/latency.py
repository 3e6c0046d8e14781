"""How soon the answer comes, and what it weighs: `python -m bench.latency`.

torch.profiler takes minutes, so its figures are kept in `build/peers`.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from bench.common import ROOT, TORCHBLAME, folder_bytes, print_table, remembered, run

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


def torch_profiler(trace):
    """Seconds from the last step to its table, and the bytes of its trace."""
    program = [sys.executable, *PROGRAM, "lstm", STEPS, "under_torch_profiler"]
    to_table = float(run(*program, "").stdout)
    run(*program, trace)
    return to_table, trace.stat().st_size


def main():
    with tempfile.TemporaryDirectory() as scratch:
        run(*TORCHBLAME, "doctor")
        ours = statistics.median(seconds_to_our_table(f"{scratch}/{n}", STEPS) for n in range(3))
        theirs, their_size = remembered(
            f"torch-{version('torch')}-lstm-{STEPS}",
            lambda: torch_profiler(Path(scratch, "trace.json")),
        )
        size = folder_bytes(f"{scratch}/0")
        print_table(
            f"{STEPS} LSTM steps, all recorded",
            ["", "torchblame", "torch.profiler", "ratio", "target"],
            [
                [
                    "last step to table",
                    f"{ours:.2f} s",
                    f"{theirs:.1f} s",
                    f"{theirs / ours:.0f}×",
                    "100×",
                ],
                [
                    "size, with stacks and memory",
                    f"{size / 1e6:.1f} MB",
                    f"{their_size / 1e6:.0f} MB",
                    f"{their_size / size:.0f}×",
                    "",
                ],
            ],
        )

        short = [*PROGRAM, "lstm", 10]
        added = [
            seconds(*TORCHBLAME, "run", "--out", f"{scratch}/short{n}", *short)
            - seconds(sys.executable, *short)
            for n in range(5)
        ]
        rows = [["10 LSTM steps, summary included", f"{statistics.median(added):.2f} s"]]
        print_table("What the launcher adds to a short script", ["", "added"], rows)


if __name__ == "__main__":
    main()
