"""What each profiler adds to a recorded step: `python -m bench.overhead [--full] [WORKLOAD…]`.

All take turns in one process, in a new order each round. A figure is the median over rounds of
the ratio to that round's unprofiled time, and its interval comes from resampling the rounds.
"""

import argparse
import contextlib
import gc
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import torchblame
from bench import workloads
from bench.common import print_table, probe

# The timed steps in a turn, and a workload's share of the time.
SIZES = {"tiny": (60, 1), "lstm": (6, 3), "scripted": (6, 2), "transformer": (5, 5)}
SIZES_IN_FULL = {"distilgpt2": (1, 5)}
FEWEST_ROUNDS = 5  # for an interval
FIRST_WINDOW = 7  # steps, in which torchblame records shapes too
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
    OURS: ours(),
    THEIRS_BARE: theirs(),
    THEIRS: theirs(with_stack=True, profile_memory=True),
}
CONTENDERS_IN_FULL = {
    "torchblame, no stacks": ours(stacks=False, memory=False),
    "torchblame, stacks": ours(memory=False),
    "torchblame, with shapes too": ours(shapes=True),
    "py-spy, 1 kHz": py_spy,
}
WRITING = {
    "unprofiled": unprofiled,
    OURS: ours(),
    THEIRS_BARE: theirs(write=True),
    THEIRS: theirs(write=True, with_stack=True, profile_memory=True),
}
TARGETS = {THEIRS: "at most 0.45", FLOOR: "toward 1.25", THEIRS_BARE: "below 1"}


class Turn(NamedTuple):
    step: float  # the median wall time, with what is done at its end
    running: float  # without that
    cpu: float  # of all threads and steps, through to the written file


def turn(contender, step, steps):
    folder = tempfile.mkdtemp()
    try:
        with contender(folder) as end_step:
            for _ in range(1 if end_step is nothing else FIRST_WINDOW):
                step()
                end_step()
            times, cpu_start = [], time.process_time()
            for _ in range(steps):
                start = time.perf_counter()
                step()
                ran = time.perf_counter()
                end_step()
                times.append((time.perf_counter() - start, ran - start))
        return Turn(*np.median(times, axis=0), time.process_time() - cpu_start)
    except PermissionError:
        return Turn(np.nan, np.nan, np.nan)
    finally:
        shutil.rmtree(folder)
        gc.collect()  # torch.profiler leaves its events in cycles


def compare(contenders, step, steps, seconds):
    """For each but the unprofiled: a `Turn` of arrays, with each round's ratio to that."""
    rounds, order, deadline = [], list(contenders), time.monotonic() + seconds
    while not rounds or time.monotonic() < deadline:
        random.Random(len(rounds)).shuffle(order)
        rounds.append({name: turn(contenders[name], step, steps) for name in order})
    times = {name: np.array([one[name] for one in rounds]) for name in contenders}
    plain = times.pop("unprofiled")
    return {name: Turn(*(own / plain).T) for name, own in times.items()}


def quotient(own, other):
    """Of what the two add, with its 95% interval."""
    if len(own) < FEWEST_ROUNDS:
        return "too few rounds"
    picks = np.random.default_rng(0).integers(len(own), size=(1000, len(own)))
    added, others = (np.median(ratios[picks], axis=1) - 1 for ratios in (own, other))
    if np.quantile(others, 0.025) <= 0:
        return "–"  # the other adds too little to tell
    low, high = np.quantile(added / others, [0.025, 0.975])
    return f"{(np.median(own) - 1) / (np.median(other) - 1):.2f} ({low:.2f} to {high:.2f})"


def medians(label, results, name, measure, target=""):
    ratios = (getattr(result[name], measure) for result in results.values())
    return [label, *(f"{np.median(own):.2f}" for own in ratios), target]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", help=", ".join(SIZES | SIZES_IN_FULL))
    parser.add_argument("--full", action="store_true", help="more contenders and workloads")
    parser.add_argument("--seconds", type=float, help="for the rounds: 120, or 600 in full")
    asked = parser.parse_args()
    known = SIZES | SIZES_IN_FULL
    sizes = {name: known[name] for name in asked.workloads or (known if asked.full else SIZES)}
    seconds = asked.seconds or (600 if asked.full else 120)
    contenders = CONTENDERS | (CONTENDERS_IN_FULL if asked.full else {})
    results, portable, writing = {}, {}, {}
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it logs each start and stop
    probe()
    for name, (steps, share) in sizes.items():
        step = workloads.build(name)
        for _ in range(3):
            step()
        turn(ours(), step, 1)  # the recorder is built and loaded
        gc.collect()
        gc.freeze()  # so that no full collection falls in one contender's turn
        own_s = seconds * share / sum(share for _, share in sizes.values())
        results[name] = compare(contenders, step, steps, own_s)
        pair = {"unprofiled": unprofiled, "portable": ours("portable")}
        portable[name] = compare(pair, step, min(steps, 6), own_s / 10)
        if asked.full and name in ("tiny", "lstm"):
            writing[name] = compare(WRITING, step, 8 * steps, own_s / 3)

    header = ["", *results, "target"]
    rows = [medians(name, results, name, "step") for name in list(contenders)[1:]]
    rows += [
        medians("portable recorder, as the step runs", portable, "portable", "running"),
        medians("the same, with reading its events", portable, "portable", "step", "3 on the LSTM"),
    ]
    print_table("A recorded step ÷ an unprofiled one", header, rows)
    rows = [
        [other, *(quotient(r[OURS].step, r[other].step) for r in results.values()), target]
        for other, target in TARGETS.items()
    ]
    print_table("What torchblame adds ÷ what another adds, with 95% intervals", header, rows)
    if writing:
        rows = [medians(name, writing, name, "cpu")[:-1] for name in list(WRITING)[1:]]
        print_table("The whole process's CPU time, writing included", ["", *writing], rows)


if __name__ == "__main__":
    main()
