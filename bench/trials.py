"""`torchblame try`: no false "faster" for a fix that does nothing, and planted gains are found.

python -m bench.trials [NULL_TRIALS [PERCENT...]]
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.common import TORCHBLAME, print_table, run

# The fix is `gc-freeze`, which has no garbage to spare here: only the planted gain depends on it.
PROGRAM = """\
import gc, random, sys, time
import torch

gain, frozen, chance = float(sys.argv[1]), gc.get_freeze_count(), random.SystemRandom()
weight = torch.randn(64, 64, requires_grad=True)
factor = 1
for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(26 * 32, 64), 32)):
    if step == 3 and gc.get_freeze_count() > frozen:  # only once, since counting is slow
        factor = 1 - gain
    start = time.perf_counter()
    (x @ weight).square().mean().backward()
    weight.grad = None
    seconds = 0.01 * chance.uniform(0.9, 1.1) * factor
    time.sleep(max(start + seconds - time.perf_counter(), 0))
"""
# A trial of nothing may end undecided. It is looked at after every pair until then.
NULL_LIMIT_S, PLANTED_LIMIT_S = 30, 120


def trial(script, gain):
    limit = PLANTED_LIMIT_S if gain else NULL_LIMIT_S
    options = ["--json", "--fix", "gc-freeze", "--time-limit", limit]
    done = run(
        *TORCHBLAME, "try", *options, script, gain, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    return json.loads(done.stdout)["trials"][0]


def main(nulls=20, *percents):
    gains = [percent / 100 for percent in percents or (10, 20, 50)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        (script := Path(folder, "train.py")).write_text(PROGRAM)
        found = list(pool.map(lambda gain: trial(script, gain), gains + [0] * nulls))
    planted, idle = found[: len(gains)], found[len(gains) :]
    verdicts = ("faster", "slower", "same", "unclear")
    counts = [sum(one["verdict"] == verdict for one in idle) for verdict in verdicts]
    bounded = sum(one["interval"] is not None for one in idle)
    print_table(
        "A fix that does nothing",
        ["trials", "with an interval", *verdicts],
        [[nulls, bounded, *counts]],
    )
    print_table(
        "Planted gains",
        ["planted", "verdict", "measured", "99% interval", "pairs"],
        [
            [
                f"{-gain:.0%}",
                one["verdict"],
                f"{one['change']:.1%}",
                " to ".join(f"{edge:.1%}" for edge in one["interval"] or ()),
                one["pairs"],
            ]
            for gain, one in zip(gains, planted, strict=True)
        ],
    )
    if counts[0] or any(one["verdict"] != "faster" for one in planted):
        sys.exit("missed: a false `faster`, or a planted gain that wasn't found")
    if bounded < nulls:
        sys.exit("the machine was too slow for every trial of nothing to reach an interval")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
