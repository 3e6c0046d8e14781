"""What each profiler adds to a recorded step: `python -m bench.overhead [WORKLOAD…]`.

All take turns in one process, in a new order each round. A figure is the median over rounds of
the ratio to that round's unprofiled time.
"""

import contextlib
import gc
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import torchblame
from bench import workloads
from bench.common import print_table, probe

# rounds, and timed steps in a turn
SIZES = {
    "tiny": (15, 60),
    "lstm": (41, 6),
    "scripted": (7, 6),
    "transformer": (9, 3),
    "distilgpt2": (3, 1),
}
OURS, THEIRS = "torchblame, stacks and memory", "torch.profiler, stacks and memory"
FLOOR, THEIRS_BARE = "empty callback", "torch.profiler, no stacks"


def nothing():
    pass


@contextlib.contextmanager
def unprofiled(_folder):
    yield nothing


@contextlib.contextmanager
def empty_callback(_folder):
    probe().add_empty_callback()
    yield nothing
    probe().remove_empty_callback()


def ours(recorder="native", **options):
    @contextlib.contextmanager
    def contender(folder):
        with torchblame.profile(folder, schedule="all", recorder=recorder, **options) as profiler:
            yield profiler.step

    return contender


def theirs(write=False, **options):
    @contextlib.contextmanager
    def contender(folder):
        with torch.profiler.profile(**options) as profiler:
            yield nothing
        if write:
            profiler.export_chrome_trace(f"{folder}/trace.json")

    return contender


@contextlib.contextmanager
def py_spy(folder):
    program = Path(sys.executable).with_name("py-spy")
    command = [
        program,
        "record",
        "--rate",
        "1000",
        "--pid",
        str(os.getpid()),
        "-o",
        f"{folder}/spy",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as spy:
        if not spy.stdout.readline():
            raise PermissionError("py-spy may not attach to this process")
        yield nothing
        spy.send_signal(signal.SIGINT)
        spy.communicate()


CONTENDERS = {
    "unprofiled": unprofiled,
    FLOOR: empty_callback,
    "torchblame, no stacks": ours(stacks=False, memory=False),
    "torchblame, stacks": ours(memory=False),
    OURS: ours(),
    THEIRS_BARE: theirs(),
    THEIRS: theirs(with_stack=True, profile_memory=True),
    "py-spy, 1 kHz": py_spy,
}
PORTABLE = {"unprofiled": unprofiled, "torchblame, portable recorder": ours("portable")}
WRITING = {
    "unprofiled": unprofiled,
    OURS: ours(),
    THEIRS_BARE: theirs(write=True),
    THEIRS: theirs(write=True, with_stack=True, profile_memory=True),
}


def turn(contender, step, steps):
    """The median step's wall time, and the CPU time of all threads through to the written file."""
    folder = tempfile.mkdtemp()
    try:
        with contender(folder) as end_step:
            step()
            end_step()
            times, cpu_start = [], time.process_time()
            for _ in range(steps):
                start = time.perf_counter()
                step()
                end_step()
                times.append(time.perf_counter() - start)
        return statistics.median(times), time.process_time() - cpu_start
    except PermissionError:
        return float("nan"), float("nan")
    finally:
        shutil.rmtree(folder)
        gc.collect()  # torch.profiler leaves its events in cycles


def compare(contenders, step, rounds, steps, measure):
    ratios, order = {name: [] for name in contenders}, list(contenders)
    for number in range(rounds):
        random.Random(number).shuffle(order)
        times = {name: turn(contenders[name], step, steps)[measure] for name in order}
        for name in contenders:
            ratios[name].append(times[name] / times["unprofiled"])
    return {name: statistics.median(values) for name, values in ratios.items()}


def show(title, results, shares):
    names = [name for name in next(iter(results.values())) if name != "unprofiled"]
    rows = [[name, *(f"{result[name]:.2f}" for result in results.values())] for name in names]
    for other in shares:
        # Where the other adds next to nothing, the quotient is noise.
        quotients = [
            f"{(result[OURS] - 1) / (result[other] - 1):.2f}" if result[other] > 1.05 else "–"
            for result in results.values()
        ]
        rows.append([f"**what torchblame adds ÷ what is added by: {other}**", *quotients])
    print_table(title, ["", *results], rows)


def main():
    observing, writing = {}, {}
    for name in sys.argv[1:] or SIZES:
        step = workloads.build(name)
        for _ in range(3):
            step()
        gc.collect()
        gc.freeze()  # so that no full collection falls in one contender's turn
        rounds, steps = SIZES[name]
        observing[name] = compare(CONTENDERS, step, rounds, steps, measure=0)
        observing[name] |= compare(PORTABLE, step, 1, min(steps, 5), measure=0)
        print(name, observing[name], file=sys.stderr)
        if name in ("tiny", "lstm"):
            writing[name] = compare(WRITING, step, 3, 8 * steps, measure=1)
    show("A recorded step ÷ an unprofiled one", observing, [THEIRS, THEIRS_BARE, FLOOR])
    if writing:
        show("The whole process's CPU time, writing included", writing, [THEIRS, THEIRS_BARE])


if __name__ == "__main__":
    main()
