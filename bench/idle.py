"""Instructions while loaded but not recording, under callgrind: `python -m bench.idle`."""

import gc
import re
import shutil
import sys
import tempfile
from pathlib import Path

from bench.common import print_table, probe, run

STEPS = 10


def count(step):
    gc.collect()
    probe().count_instructions()
    step()  # lets valgrind translate the code
    probe().zero_count()
    for _ in range(STEPS):
        step()
    probe().dump_count()


def counted_program(out):
    """One process for both counts, so that they share a heap."""
    import time

    import torchblame
    from bench import workloads

    step = workloads.build("lstm")

    def warm_up():
        for _ in range(10):
            step()
        time.sleep(2)

    warm_up()
    count(step)
    with torchblame.profile(out, recorder="native"):
        warm_up()  # past the default schedule's first window
        count(step)
    warm_up()
    count(step)


def main():
    if not shutil.which("valgrind"):
        print("\nvalgrind is not installed: no instruction counts")
        return
    probe()
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--tool=callgrind", "--instr-atstart=no", "--separate-threads=yes"]
        flags.append(f"--callgrind-out-file={scratch}/count")
        run("valgrind", *flags, sys.executable, "-m", "bench.idle", f"{scratch}/out")
        # The writer's thread works by the clock, which callgrind stretches a hundredfold, so only
        # the training thread is counted. `long_run` has the CPU time of all threads.
        dumps = [Path(scratch, f"count.{number}-01").read_text() for number in (1, 2, 3)]
    before, loaded, after = (int(re.search(r"^totals: (\d+)", d, re.M)[1]) / STEPS for d in dumps)
    rows = [
        [label, f"{instructions:,.0f}", f"{instructions / before - 1:+.3%}"]
        for label, instructions in [
            ("before profiling", before),
            ("loaded, between windows", loaded),
            ("after profiling", after),
        ]
    ]
    print_table(
        "Instructions in an LSTM step, on the training thread", ["", "instructions", "change"], rows
    )


if __name__ == "__main__":
    counted_program(sys.argv[1]) if sys.argv[1:] else main()
