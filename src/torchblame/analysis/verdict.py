"""The sentence that opens a report."""

from pathlib import PureWindowsPath

import polars as pl

from torchblame.analysis.run import Run

_PHASES = {
    "data": "Waiting for data",
    "forward": "Forward",
    "backward": "Backward",
    "optimizer": "The optimizer",
    "other": "Work outside data, model and optimizer",
}


def verdict(run: Run) -> str:
    if run.device:
        return str(run.device.verdict)
    whole = run.summary.recorded_ms
    if not whole:
        return "No step was recorded."
    phase = run.phases.sort("total_ms", descending=True, maintain_order=True).row(0, named=True)
    span = "the step" if run.summary.recorded else "the trace"
    sentence = f"{_PHASES[phase['name']]} takes {phase['total_ms'] / whole:.0%} of {span}"
    lines = run.lines.filter("loop", pl.col("process") == "main").drop_nulls("file")
    if lines.is_empty():
        return f"{sentence}."
    top = lines.row(0, named=True)
    # A Windows path splits at both kinds of slash.
    place = f"{PureWindowsPath(top['file']).name}:{top['line']}"
    return f"{sentence}; the costliest line is {place} ({top['total_ms'] / whole:.0%})."
