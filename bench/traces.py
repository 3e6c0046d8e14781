"""How fast traces open: `python -m bench.traces`, with TORCHBLAME_TRACE_CORPUS set.

Each figure is a whole command in a new process, start-up included. The large traces are real
ones repeated end to end, with their clocks and ids moved on.
"""

import argparse
import gzip
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
OPERATORS = "ddp_v100_memory/rank1.json.gz"
STACKS = "rocm_mi300_train_stack/rank0.json.gz"
RANKS = "dlrm_8rank_nccl"

# Its loading alone, with no analysis and no report. It times itself too, to leave out its imports.
HTA = """
import sys, time
from hta.trace_analysis import TraceAnalysis
start = time.perf_counter()
TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/")
print(time.perf_counter() - start)
"""

_MOVING = re.compile(
    rb'("(?:ts|correlation|id|External id|Sequence number|Python id|Python parent id)": )(\d+)'
)


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float  # of the largest process
    output: str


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


def measure(command: list[str | Path], repeats: int = 1) -> Usage:
    """The fastest run."""
    # A child starts with its parent's peak memory, so a small process has to stand between.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "u = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(u.ru_utime + u.ru_stime, u.ru_maxrss)"
    )
    runs = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", launcher, *command], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        output, _, usage = done.stdout.rstrip().rpartition("\n")
        cpu, peak = map(float, usage.split())
        peak_mb = peak / 1e6 * (1 if sys.platform == "darwin" else 1024)
        runs.append(Usage(time.perf_counter() - start, cpu, peak_mb, output))
    return min(runs)


def report(path: Path, *flags: str, repeats: int = 1) -> Usage:
    return measure([sys.executable, "-m", "torchblame", "report", path, *flags], repeats)


def hta_python(folder: Path) -> Path:
    """HolisticTraceAnalysis gets an environment of its own, since it brings pandas and Jupyter."""
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        print(f"Installing HolisticTraceAnalysis into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        requirements = ROOT / "requirements" / "hta.txt"
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
        ready.touch()
    return python


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def beside_hta(corpus: Path, work: Path, options: argparse.Namespace) -> None:
    python = hta_python(options.hta_env)
    heading("trace", "torchblame report", "HTA, loading only", "its imports aside", "ratio", "peak")
    for megabytes in (54, 430):
        trace = repeat_trace(corpus / OPERATORS, work / "trace.json", megabytes)
        ours = report(trace, repeats=3)
        theirs = measure([python, "-c", HTA, trace], repeats=3 if megabytes < 100 else 1)
        row(
            f"{trace.stat().st_size / 1e6:.0f} MB",
            f"{ours.seconds:.2f} s",
            f"{theirs.seconds:.2f} s",
            f"{float(theirs.output.split()[-1]):.2f} s",
            f"{theirs.seconds / ours.seconds:.1f}×",
            f"{ours.peak_mb:.0f} MB against {theirs.peak_mb:.0f} MB",
        )


def large(corpus: Path, work: Path, options: argparse.Namespace) -> None:
    heading("trace", "size", "time", "CPU time", "MB/s", "peak memory")
    for label, source in (("kernels and memory", OPERATORS), ("Python stacks", STACKS)):
        for megabytes in (options.megabytes // 4, options.megabytes):
            trace = repeat_trace(corpus / source, work / "trace.json", megabytes)
            size, usage = trace.stat().st_size / 1e6, report(trace)
            times = f"{usage.seconds:.1f} s", f"{usage.cpu_seconds:.1f} s"
            speed, peak = f"{size / usage.seconds:.0f}", f"{usage.peak_mb:.0f} MB"
            row(label, f"{size:.0f} MB", *times, speed, peak)


def many_ranks(corpus: Path, work: Path, options: argparse.Namespace) -> None:
    folder = repeat_ranks(corpus / RANKS, work / "ranks", options.ranks)
    heading("ranks", "engine", "time", "peak memory of one process")
    for engine in ("process", "ray") if importlib.util.find_spec("ray") else ("process",):
        usage = report(folder, "--engine", engine)
        row(options.ranks, engine, f"{usage.seconds:.1f} s", f"{usage.peak_mb:.0f} MB")


def main() -> None:
    parts = {"hta": beside_hta, "large": large, "ranks": many_ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--megabytes", type=int, default=2050, help="of the large traces")
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--hta-env", type=Path, default=ROOT / ".venv-hta")
    options = parser.parse_args()
    corpus = os.environ.get("TORCHBLAME_TRACE_CORPUS")
    if not corpus:
        print("Skipping the trace benchmark: TORCHBLAME_TRACE_CORPUS is not set.")
        return
    with tempfile.TemporaryDirectory() as work:
        for name, part in parts.items():
            if options.only in (None, name):
                part(Path(corpus), Path(work), options)


if __name__ == "__main__":
    main()
