"""Memory and time of reading long recordings: `python -m bench.streaming [STEPS]`.

The LSTM is recorded with every step, for a tenth of STEPS and for all of them. The default, 2,000,
is about what the default size limit allows. Recordings are kept in `build/`.
"""

import os
import subprocess
import sys
import time

from bench.common import ROOT, TORCHBLAME, folder_bytes, print_table, run

MOST_GROWTH, MOST_BYTES = 2, 10**9


def record(steps, out):
    import torchblame
    from bench import workloads

    step = workloads.build("lstm")
    with torchblame.profile(out, schedule="all"):
        for _ in range(int(steps)):
            step()


def recording(steps):
    folder = ROOT / "build" / f"streaming-{steps}"
    if not folder.exists():
        run(sys.executable, "-m", "bench.streaming", "record", steps, folder)
    return folder


def measure(*arguments):
    """A command's seconds and its peak resident bytes."""
    start = time.perf_counter()
    child = subprocess.Popen([*TORCHBLAME, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main(steps=2000):
    sizes = int(steps) // 10, int(steps)
    folders = [recording(size) for size in sizes]
    commands = {
        "report": lambda folder: ("report", folder),
        "diff": lambda folder: ("diff", folder, folder),
        "report --html": lambda folder: ("report", folder, "--html", f"{folder}.html"),
    }
    rows, missed = [], []
    for name, command in commands.items():
        (short_s, short_bytes), (long_s, long_bytes) = (measure(*command(f)) for f in folders)
        seconds = f"{short_s:.1f} s", f"{long_s:.1f} s"
        memory = f"{short_bytes / 1e6:.0f} MB", f"{long_bytes / 1e6:.0f} MB"
        rows.append([f"`{name}`", *seconds, *memory, f"{long_bytes / short_bytes:.2f}×"])
        if long_bytes > min(MOST_GROWTH * short_bytes, MOST_BYTES):
            missed.append(name)
    header = [f"{what}, {size:,} steps" for what in ("time", "peak memory") for size in sizes]
    title = f"Reading a long recording ({folder_bytes(folders[1]) / 1e6:.0f} MB on disk)"
    print_table(title, ["command", *header, "growth"], rows)
    sys.exit(f"over the target for memory: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    record(*sys.argv[2:]) if sys.argv[1:2] == ["record"] else main(*sys.argv[1:])
