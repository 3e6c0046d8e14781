"""Are the findings' estimates true, and does the CI gate tell a regression from noise?"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torchblame
from bench.common import ROOT, TORCHBLAME, print_table, run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
ON_RANKS = ("straggler", "sync-every-batch")
IN_FEW_STEPS = ("recompiles", "step-spikes", "worker-restarts")

# Ten equal products a step, so two more are a fifth.
GATED = """\
import torch

model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
inputs, mixer = torch.randn(256, 512), torch.randn(512, 512) / 23
for _ in range(100):
    batch = inputs @ mixer @ mixer @ mixer @ mixer
    batch = batch @ mixer @ mixer @ mixer @ mixer
    # room
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
"""
PLANTED = "batch = batch @ mixer.T @ mixer"


def record(out, *program):
    run(*TORCHBLAME, "run", "--out", out, *program)
    return out


def saving_applied(rule, slow, fixed):
    """By the mean step, since what some rules remove is in only a few of the steps."""
    if rule == "memory-leak":
        curves = [run.memory.devices["cpu"].run_curve["live_bytes"] for run in (slow, fixed)]
        return curves[0].diff().median() - curves[1].diff().median()

    if rule == "outside-steps":
        total = torchblame.diff(slow, fixed).total
        return total.before_ms - total.after_ms

    # Inference with gradients on is observed whole, so its twin is judged by such steps too.
    observed = slow.steps["observed"].all()

    def mean_ms(run):
        steps = run.steps.filter(run.steps["step"] >= 2)
        if rule not in IN_FEW_STEPS:
            steps = steps.filter(steps["observed"] == observed)
        return steps["total_ms"].mean()

    return mean_ms(slow) - mean_ms(fixed)


def estimates(folder, repeats, prefix):
    rows, all_within = [], True
    for script in sorted((ROOT / "examples" / "findings").glob("*.py")):
        if not (rule := script.stem.replace("_", "-")).startswith(prefix):
            continue
        program = ["--", *TORCHRUN, script] if rule in ON_RANKS else [script]
        column, unit, scale = "saving_ms", "ms", 1
        if rule == "memory-leak":
            column, unit, scale = "saving_bytes", "MiB", 2**20
        estimated, measured, gone = [], [], True
        for repeat in range(repeats):
            slow = torchblame.load(record(folder / f"{rule}-{repeat}", *program))
            fixed = torchblame.load(record(folder / f"{rule}-{repeat}-fixed", *program, "--fixed"))
            estimated.append(slow.findings.filter(id=rule)[column].sum() / scale)
            measured.append(saving_applied(rule, slow, fixed) / scale)
            gone &= rule not in fixed.findings["id"]
        estimate, truth = statistics.median(estimated), statistics.median(measured)
        ratio = estimate / truth if truth else float("inf")
        all_within &= 0.5 <= ratio <= 2 and gone
        figures = f"{estimate:.3g} {unit}", f"{truth:.3g} {unit}", f"{ratio:.2f}"
        rows.append((f"`{rule}`", *figures, "yes" if gone else "NO"))
    header = "finding", "estimated", "measured", "ratio (0.5 to 2)", "gone once fixed"
    print_table("Saving a step, estimated and with the fix applied", header, rows)
    return all_within


def gate(before, after):
    command = [*TORCHBLAME, "diff", before, after, "--json", "--fail-above", "5%"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1) or not done.stdout:
        sys.exit(f"diff failed:\n{done.stderr}")
    return done.returncode == 1, json.loads(done.stdout)


def gates(folder, pairs, slowdowns):
    base, slower = folder / "base.py", folder / "slower.py"
    base.write_text(GATED)
    slower.write_text(GATED.replace("# room", PLANTED))

    def pair(name, second):
        return gate(record(folder / f"{name}-a", base), record(folder / f"{name}-b", second))

    same = [pair(f"same-{index}", base) for index in range(pairs)]
    planted = [pair(f"planted-{index}", slower) for index in range(slowdowns)]
    false_alarms = sum(failed for failed, _ in same)
    caught = sum(failed for failed, _ in planted)
    first = sum(diff["lines"][0]["source"] == PLANTED for _, diff in planted)

    def middles(diffs):
        return [
            f"{statistics.median(abs(diff[measure][key]) for _, diff in diffs):.1%}"
            for measure in ("step", "total")
            for key in ("change", "noise")
        ]

    print_table(
        "`diff --fail-above 5%`",
        ("runs", "pairs", "failed", "line first", "step", "its noise", "total", "its noise"),
        [
            (name, len(diffs), *counts, *middles(diffs))
            for name, diffs, counts in (
                ("identical", same, (false_alarms, "")),
                ("a fifth slower", planted, (caught, first)),
            )
        ],
    )
    return not false_alarms and caught == first == slowdowns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["estimates", "gate"])
    parser.add_argument("--rule", default="", help="only the examples whose ids begin so")
    parser.add_argument("--repeats", type=int, default=3, help="of each fix, and of the slowdown")
    parser.add_argument("--pairs", type=int, default=20, help="of identical runs")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        met = args.only == "gate" or estimates(Path(name), args.repeats, args.rule)
        met &= args.only == "estimates" or gates(Path(name), args.pairs, args.repeats)
    print("\nEvery target is met." if met else "\nA TARGET IS MISSED.")


if __name__ == "__main__":
    main()
