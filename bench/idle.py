"""Instructions while loaded but not recording, under callgrind: `python -m bench.idle`."""

import gc
import re
import shutil
import sys
import tempfile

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
        for _ in range(30):  # Python specialises code once it has run a few times
            step()
        time.sleep(2)

    warm_up()
    count(step)
    with torchblame.profile(out, recorder="native"):
        warm_up()  # past the default schedule's first window
        count(step)
    warm_up()
    count(step)


def instructions(dump):
    """In a step: all, and those outside allocators, whose work changes with the heap's history."""
    listing = run("callgrind_annotate", "--threshold=100", "--auto=no", dump).stdout
    rows = re.findall(r"^ *([\d,]+) \(.*?\) +(.*)", listing, re.M)
    [total] = [int(n.replace(",", "")) for n, name in rows if name.startswith("PROGRAM TOTALS")]
    in_malloc = sum(
        int(n.replace(",", "")) for n, name in rows if "malloc.c:" in name or "malloc/" in name
    )
    return total / STEPS, (total - in_malloc) / STEPS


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
        counts = [instructions(f"{scratch}/count.{number}-01") for number in (1, 2, 3)]
    labels = ("before profiling", "loaded, between windows", "after profiling")
    rows = [
        [
            label,
            *(f"{n:,.0f} ({n / first - 1:+.3%})" for n, first in zip(own, counts[0], strict=True)),
        ]
        for label, own in zip(labels, counts, strict=True)
    ]
    header = ["", "all", "outside C's and Python's allocators"]
    print_table("Instructions in an LSTM step, on the training thread", header, rows)


if __name__ == "__main__":
    counted_program(sys.argv[1]) if sys.argv[1:] else main()
