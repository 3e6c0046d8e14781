"""Runs every benchmark, or those named, each in a process of its own."""

import subprocess
import sys

ALL = ["overhead", "latency", "idle", "long_run", "accuracy", "advice", "traces", "page", "gpu", "plan"]

failed = [
    name
    for name in sys.argv[1:] or ALL
    if subprocess.run([sys.executable, "-m", f"bench.{name}"]).returncode
]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
