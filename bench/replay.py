"""Does the replay give the measured step, predict a change that is really made, and cost little?"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torchblame
from bench.common import ROOT, TORCHBLAME, print_table, run
from torchblame.analysis.replay import analysis

PROGRAM = Path(__file__).with_name("replay_program.py")
CUDA, SIMULATOR = ROOT / ".venv-cuda" / "bin", ROOT / "build" / "simulator" / "libcuda.so.1"
LARGEST_TRACE = "ddp_v100_memory"

# For each scene: where it runs, its ranks, and the changes, each a factor for some of its knobs.
SCENES = {
    "cpu": ("cpu", 1, [{"products": 0.5}, {"pause": 0, "block": 2}]),
    "workers": ("cpu", 1, [{"load": 0.75}, {"load": 0.1}, {"compute": 0.5}]),
    "thread": ("cpu", 1, [{"helper": 0.25}]),
    "two-ranks": ("cpu", 2, [{"late": 0}]),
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


def measure(out, scene, changes):
    """One launch records the scene, and another times it under each change with no profiler."""
    machine, ranks, _ = SCENES[scene]
    python, environment = sys.executable, os.environ
    if machine != "cpu":
        python, environment = CUDA / "python", os.environ | {"LD_PRELOAD": str(SIMULATOR)}
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = [python, *([*launcher, f"--nproc-per-node={ranks}"] * (ranks > 1)), PROGRAM, scene]
    times = out.with_suffix(".txt")
    if not times.exists():
        run(python, "-m", "torchblame", "run", "--out", out, "--", *program, env=environment)
        settings = [",".join(f"{knob}={f}" for knob, f in change.items()) for change in changes]
        times.write_text(run(*program, *settings, env=environment).stdout)
    return torchblame.load(out), list(map(float, times.read_text().split()))


def unchanged_row(name, recording):
    replay = recording.replay
    replayed = replay.step_ms(replay.as_recorded)
    path = replay.critical(replay.as_recorded)
    lanes = path.group_by("lane").agg(ms=path["critical_ms"].alias("ms").sum()).height
    shares = {lane: rows["critical_ms"].sum() / replayed for (lane,), rows in path.group_by("lane")}
    ranked = sorted(shares.items(), key=lambda pair: -pair[1])[:lanes]
    through = ", ".join(f"{lane} {share:.0%}" for lane, share in ranked if share >= 0.005)
    error = replayed / replay.measured_ms - 1
    return abs(error), (
        name,
        f"{replay.measured_ms:.2f}",
        f"{replayed:.2f}",
        f"{error:+.1%}",
        through,
    )


def unchanged(folder, corpus):
    found = []
    for case in sorted(corpus.iterdir()) if corpus else ():
        if any(case.glob("*.json.gz")) and (trace := torchblame.load(case)).summary.seen:
            found.append(unchanged_row(case.name, trace))
    for script in examples():
        if not (out := folder / script.stem).exists():
            two = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--nproc-per-node=2",
            ]
            command = ["--", *two, script] if script.stem == "straggler" else [script]
            run(*TORCHBLAME, "run", "--out", out, "--stop-after", 20, *command)
        found.append(unchanged_row(script.name, torchblame.load(out)))
    header = "input", "measured ms", "replayed ms", "error (3%)", "the critical path"
    print_table("The unchanged replay", header, [row for _, row in found])
    return all(error <= 0.03 for error, _ in found)


def examples():
    """Less those that download a model or record themselves, unless --all-examples is given."""
    scripts = [
        *(ROOT / "examples").glob("tutorial_*.py"),
        *(ROOT / "examples").glob("findings/*.py"),
    ]
    return sorted(scripts)


def planted(folder, scenes):
    rows, errors = [], []
    for scene in scenes:
        machine, ranks, changes = SCENES[scene]
        if machine != "cpu" and not (SIMULATOR.exists() and CUDA.exists()):
            print(
                f"{scene} is left out: it needs .venv-cuda and `make {SIMULATOR.relative_to(ROOT)}`."
            )
            continue
        recording, (before, *afters) = measure(folder / scene, scene, changes)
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
    """Loading is all that `report` does but start and print, so its share is the larger one."""

    def seconds():
        start = time.process_time()
        torchblame.load(corpus / LARGEST_TRACE)
        return time.process_time() - start

    pairs = []
    for _ in range(3):
        with mock.patch.object(analysis.REPLAY.reduce, "__code__", (lambda window: None).__code__):
            without = seconds()
        pairs.append((without, seconds()))
    without, whole = map(min, zip(*pairs, strict=True))
    row = f"{without:.2f}", f"{whole:.2f}", f"{whole / without - 1:+.0%}"
    print_table(
        "CPU seconds to load the 54 MB trace", ("no replay", "with it", "added (30%)"), [row]
    )
    return whole <= 1.3 * without


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["unchanged", "planted", "time"])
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
            "unchanged": lambda: unchanged(folder, corpus),
            "planted": lambda: planted(folder, args.scenes),
            "time": lambda: corpus is None or added_time(corpus),
        }
        met = [part() for name, part in parts.items() if args.only in (None, name)]
    print("\nEvery target is met." if all(met) else "\nA TARGET IS MISSED.")


if __name__ == "__main__":
    main()
