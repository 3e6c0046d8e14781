"""How fast traces open: `python -m bench.traces`, with TORCHBLAME_TRACE_CORPUS set.

Each figure is a whole command in a new process, start-up included. The large traces are real
ones repeated end to end, with their clocks and ids moved on. HolisticTraceAnalysis is slow, so its
figures are kept in `build/peers`.
"""

import argparse
import compileall
import functools
import gzip
import importlib.util
import json
import os
import re
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import NamedTuple

from bench.common import ROOT, TORCHBLAME, print_table, remembered, run

OPERATORS = "ddp_v100_memory/rank1.json.gz"
STACKS = "rocm_mi300_train_stack/rank0.json.gz"
RANKS = "dlrm_8rank_nccl"

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/")
"""

# A child starts with its parent's peak memory, so a small process has to stand between.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
USAGE = "time", "CPU time", "peak memory"

_MOVING = re.compile(
    rb'("(?:ts|correlation|id|External id|Sequence number|Python id|Python parent id)": )(\d+)'
)


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float  # of the largest process

    @property
    def cells(self) -> list[str]:
        return [f"{self.seconds:.1f} s", f"{self.cpu_seconds:.1f} s", f"{self.peak_mb:.0f} MB"]


def repeat_trace(source: Path, target: Path, megabytes: int) -> Path:
    data = gzip.decompress(source.read_bytes())
    times = [event["ts"] for event in json.loads(data)["traceEvents"] if event["ph"] == "X"]
    period = int((max(times) - min(times)) * 1.05)
    first = data.index(b"[", data.index(b'"traceEvents"')) + 1
    last = data.rindex(b"]")
    parts = _MOVING.split(data[first:last])
    numbers = [int(number) for number in parts[2::3]]
    strides = [period if key.startswith(b'"ts"') else 10**8 for key in parts[1::3]]
    with open(target, "wb") as file:
        file.write(data[:first])
        for copy in range(max(1, round(megabytes * 1e6 / len(data)))):
            parts[2::3] = [b"%d" % (n + copy * s) for n, s in zip(numbers, strides, strict=True)]
            file.write(b"," * bool(copy) + b"".join(parts))
        file.write(data[last:])
    return target


def repeat_ranks(source: Path, target: Path, count: int) -> Path:
    originals = [gzip.decompress(path.read_bytes()) for path in sorted(source.glob("*.gz"))]
    target.mkdir()
    for rank in range(count):
        info = b'"rank": %d, "world_size": %d' % (rank, count)
        data = re.sub(rb'"rank": \d+, "world_size": \d+', info, originals[rank % len(originals)])
        (target / f"rank{rank}.json.gz").write_bytes(gzip.compress(data, 1))
    return target


def measure(command: list[str | Path]) -> Usage:
    start = time.perf_counter()
    done = run(sys.executable, "-S", "-c", METER, *command)
    cpu_seconds, peak = map(float, done.stdout.split())
    peak_mb = peak / 1e6 * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - start, cpu_seconds, peak_mb)


def report(path: Path, *flags: str) -> Usage:
    return measure([*TORCHBLAME, "report", path, *flags])


def hta_python(folder: Path) -> Path:
    """HolisticTraceAnalysis gets an environment of its own, since it brings pandas and Jupyter."""
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        print(f"Installing HolisticTraceAnalysis into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        requirements = ROOT / "requirements" / "hta.txt"
        run(python, "-m", "pip", "install", "-q", "-r", requirements)
        ready.touch()
    return python


def beside_hta(corpus: Path, work: Path, options: argparse.Namespace) -> None:
    def hta(trace: Path, repeats: int) -> Usage:
        python = hta_python(options.hta_env)
        return min(measure([python, "-c", HTA, trace]) for _ in range(repeats))

    rows = []
    for megabytes, repeats, target in ((54, 3, 8), (430, 1, 15)):
        trace = repeat_trace(corpus / OPERATORS, work / "trace.json", megabytes)
        ours = min(report(trace) for _ in range(3))
        theirs = Usage(*remembered(f"hta-{megabytes}MB", functools.partial(hta, trace, repeats)))
        rows.append(
            [
                f"{trace.stat().st_size / 1e6:.0f} MB",
                *(f"{usage.seconds:.2f} s, {usage.peak_mb:.0f} MB" for usage in (ours, theirs)),
                f"{theirs.seconds / ours.seconds:.1f}×",
                f"{target}×",
                f"{theirs.cpu_seconds / ours.cpu_seconds:.1f}×",
            ]
        )
    header = ["trace", "torchblame report", "HTA, loading only", "faster", "target", "in CPU time"]
    print_table("A trace, beside HolisticTraceAnalysis", header, rows)


def large(corpus: Path, work: Path, options: argparse.Namespace) -> None:
    rows = []
    for label, source in (("kernels and memory", OPERATORS), ("Python stacks", STACKS)):
        for megabytes in (options.megabytes // 4, options.megabytes):
            trace = repeat_trace(corpus / source, work / "trace.json", megabytes)
            rows.append([label, f"{trace.stat().st_size / 1e6:.0f} MB", *report(trace).cells])
    print_table("Large traces", ["trace", "size", *USAGE], rows)


def many_ranks(corpus: Path, work: Path, options: argparse.Namespace) -> None:
    counts = options.ranks, 4 * options.ranks
    folders = [repeat_ranks(corpus / RANKS, work / f"ranks{count}", count) for count in counts]
    few, many = map(report, folders)
    growth = [f"{more / less:.1f}×" for less, more in zip(few, many, strict=True)]
    rows = [
        [f"{counts[0]:,}", *few.cells, "10 s for 256"],
        [f"{counts[1]:,}", *many.cells, ""],
        ["growth", *growth, "4× the time, 2× the memory"],
    ]
    if importlib.util.find_spec("ray"):
        rows.append([f"{counts[0]:,}, on Ray", *report(folders[0], "--engine", "ray").cells, ""])
    print_table("Many ranks", ["ranks", *USAGE, "target"], rows)


def main() -> None:
    parts = {"hta": beside_hta, "large": large, "ranks": many_ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--megabytes", type=int, default=2050, help="of the large traces")
    parser.add_argument("--ranks", type=int, default=256, help="and then four times as many")
    parser.add_argument("--hta-env", type=Path, default=ROOT / ".venv-hta")
    options = parser.parse_args()
    corpus = os.environ.get("TORCHBLAME_TRACE_CORPUS")
    if not corpus:
        print("Skipping the trace benchmark: TORCHBLAME_TRACE_CORPUS is not set.")
        return
    compileall.compile_dir(ROOT / "src", quiet=1)  # as an installed package is, and HTA
    with tempfile.TemporaryDirectory() as work:
        for name, part in parts.items():
            if options.only in (None, name):
                part(Path(corpus), Path(work), options)


if __name__ == "__main__":
    main()
