"""Does the replay give the measured step, predict a change that is really made, and cost little?"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import polars as pl

import torchblame
from bench.common import ROOT, TORCHBLAME, print_table, run

PROGRAM = Path(__file__).with_name("replay_program.py")
CUDA, SIMULATOR = ROOT / ".venv-cuda" / "bin", ROOT / "build" / "simulator" / "libcuda.so.1"
LARGEST_TRACE = "ddp_v100_memory"
EXAMPLES = ROOT / "examples"
# These record themselves, and import a framework or a model each.
SLOW_EXAMPLES = ("python_api", "with_lightning", "with_transformers", "finetune_distilgpt2")
# One process for the others: importing torch takes longer than most of them.
EACH_EXAMPLE = """
import pathlib, runpy, sys
import torchblame

folder, *scripts = map(pathlib.Path, sys.argv[1:])
for script in scripts:
    sys.argv = [str(script)]
    with torchblame.profile(folder / script.stem):
        runpy.run_path(str(script), run_name="__main__")
"""
REPORT = "from torchblame.cli import main; main()"
NO_GRAPHS = "vars(REPLAY)['reduce'] = None"
IMPORT = "from torchblame.analysis.replay.analysis import REPLAY"

# For each scene: where it runs, its ranks, and the changes, each a factor for some of its knobs.
SCENES = {
    "cpu": ("cpu", 1, [{"products": 0.5}, {"pause": 0, "block": 2}]),
    "workers": ("cpu", 1, [{"load": 0.75}, {"load": 0.1}, {"compute": 0.5}]),
    "thread": ("cpu", 1, [{"helper": 0.25}]),
    "two-ranks": ("cpu", 2, [{"late": 0}]),
    "pipeline": ("cpu", 2, [{"stage": 0.5}, {"next": 0}]),
    "four-ranks": ("cpu", 4, [{"late": 0.25}]),
    "gpu": ("simulated GPU", 1, [{"kernel": 0.5}, {"kernel": 0.1}, {"host": 0.5}]),
    "gpu-sync": ("simulated GPU", 1, [{"read": 0}, {"side": 3}]),
    "gpu-ranks": ("simulated GPU", 2, [{"slow": 0.25}, {"message": 0.5}]),
}


def line_of(knob):
    """The program marks the line that each knob scales."""
    lines = PROGRAM.read_text().split("\n")
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"# knob: {knob}")]
    return f"{PROGRAM.name}:{number}"


def launcher(ranks):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []


def measure(folder, scenes):
    """Scenes that run in the same place share a launch."""
    launches = defaultdict(dict)
    for scene in scenes:
        machine, ranks, changes = SCENES[scene]
        if not (folder / f"{scene}.json").exists():
            launches[machine, ranks][scene] = changes
    for (machine, ranks), together in launches.items():
        python, environment = sys.executable, os.environ
        if machine != "cpu":
            python, environment = CUDA / "python", os.environ | {"LD_PRELOAD": str(SIMULATOR)}
        run(python, *launcher(ranks), PROGRAM, folder, json.dumps(together), env=environment)


def unchanged(title, recordings):
    rows, worst = [], 0
    for name, recording in recordings:
        replay = recording.replay
        replayed = replay.step_ms(replay.as_recorded)
        lanes = replay.critical(replay.as_recorded).group_by("lane")
        shares = lanes.agg(share=pl.sum("critical_ms") / replayed).filter(pl.col("share") > 0.005)
        through = (f"{lane} {s:.0%}" for lane, s in shares.sort("share", descending=True).rows())
        worst = max(worst, abs(error := replayed / replay.measured_ms - 1))
        figures = f"{replay.measured_ms:.2f}", f"{replayed:.2f}", f"{error:+.1%}"
        rows.append((name, *figures, ", ".join(through)))
    header = "input", "measured ms", "replayed ms", "error (3%)", "the critical path"
    print_table(f"The unchanged replay of {title}", header, rows)
    return worst <= 0.03


def traces(corpus):
    for case in sorted(corpus.iterdir()):
        if any(case.glob("*.json.gz")) and (trace := torchblame.load(case)).summary.seen:
            yield case.name, trace


def examples(folder, with_slow):
    scripts = sorted([*EXAMPLES.glob("tutorial_*.py"), *EXAMPLES.glob("findings/*.py")])
    scripts += [EXAMPLES / f"{name}.py" for name in SLOW_EXAMPLES] * with_slow
    together = []
    for script in scripts:
        if (out := folder / script.stem).exists():
            continue
        ranks = 2 if "init_process_group" in script.read_text() else 1
        if ranks > 1 or script.stem in SLOW_EXAMPLES:
            command = [*TORCHBLAME, "run", "--out", out, "--", sys.executable, *launcher(ranks)]
            subprocess.run([*command, script], cwd=folder, capture_output=True, check=True)
        else:
            together.append(script)
    if together:
        run(sys.executable, "-c", EACH_EXAMPLE, folder, *together)
    return ((script.name, torchblame.load(folder / script.stem)) for script in scripts)


def planted(folder, scenes):
    if not (SIMULATOR.exists() and CUDA.exists()):
        print("The simulated GPU is left out: `make bench-gpu` sets it up.")
        scenes = [scene for scene in scenes if SCENES[scene][0] == "cpu"]
    measure(folder, scenes)
    rows, errors = [], []
    for scene in scenes:
        machine, ranks, changes = SCENES[scene]
        recording = torchblame.load(folder / scene)
        before, *afters = json.loads((folder / f"{scene}.json").read_text())
        for change, after in zip(changes, afters, strict=True):
            result = recording.what_if({line_of(knob): factor for knob, factor in change.items()})
            errors.append(abs(error := result.after_ms / after - 1))
            named = ", ".join(f"{knob} × {factor}" for knob, factor in change.items())
            figures = (f"{ms:.1f}" for ms in (before, result.before_ms, after, result.after_ms))
            rows.append(
                (scene, machine, ranks, named, *figures, f"{error:+.1%}", result.limited_by)
            )
    header = "scene", "on", "ranks", "change", "before", "replayed", "after", "predicted", "error"
    print_table("Predicted against rerun, in ms a step", (*header, "then limited by"), rows)
    median, worst = statistics.median(errors), max(errors)
    print(f"\nOf {len(errors)} changes: median {median:.1%} (5%), worst {worst:.1%} (15%).")
    return median <= 0.05 and worst <= 0.15


def added_time(corpus):
    def seconds(program):
        before = os.times()
        run(sys.executable, "-c", program, "report", corpus / LARGEST_TRACE)
        return sum(os.times()[2:4]) - sum(before[2:4])

    programs = f"{IMPORT}; {NO_GRAPHS}; {REPORT}", f"{IMPORT}; {REPORT}"
    pairs = [list(map(seconds, programs)) for _ in range(3)]
    without, whole = map(min, zip(*pairs, strict=True))
    row = f"{without:.2f}", f"{whole:.2f}", f"{whole / without - 1:+.0%}"
    header = "no replay", "with it", "added (30%)"
    print_table("CPU seconds of `report` on the 54 MB trace", header, [row])
    return whole <= 1.3 * without


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["traces", "examples", "planted", "time"])
    parser.add_argument("--all-examples", action="store_true", help="the slow ones too")
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--keep", type=Path, help="a folder for the recordings, which are reused")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    corpus = Path(name) if (name := os.environ.get("TORCHBLAME_TRACE_CORPUS")) else None
    if corpus is None:
        print("The traces are left out: set TORCHBLAME_TRACE_CORPUS.")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (args.keep or Path(temporary)).resolve()).mkdir(exist_ok=True)
        parts = {
            "traces": lambda: corpus is None or unchanged("the traces", traces(corpus)),
            "examples": lambda: unchanged("the examples", examples(folder, args.all_examples)),
            "planted": lambda: planted(folder, args.scenes),
            "time": lambda: corpus is None or added_time(corpus),
        }
        met = [part() for name, part in parts.items() if args.only in (None, name)]
    print("\nEvery target is met." if all(met) else "\nA TARGET IS MISSED.")


if __name__ == "__main__":
    main()
