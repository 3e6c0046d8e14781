"""Runs every benchmark, or those named, each in a process of its own."""

import subprocess
import sys

RECORDING = ["overhead", "long_run", "pulse", "idle", "growth", "gpu"]
READING = ["latency", "streaming", "traces", "page"]
ACCURACY = ["accuracy", "advice", "models", "replay", "plan", "trials"]
ALL = [*RECORDING, *READING, *ACCURACY]

failed = [
    name
    for name in sys.argv[1:] or ALL
    if subprocess.run([sys.executable, "-m", f"bench.{name}"]).returncode
]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
