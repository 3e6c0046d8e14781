"""The sentence that opens a report."""

from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import place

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
    lines = run.lines.filter("loop").drop_nulls("file")
    in_workers = lines.filter(process="worker")
    if phase["name"] == "data" and in_workers.height:
        slowest = place(*in_workers["file", "line"].row(0))
        return f"{sentence}; the workers' costliest line is {slowest}."
    lines = lines.filter(process="main")
    if lines.is_empty():
        return f"{sentence}."
    share = lines["total_ms"][0] / whole
    return (
        f"{sentence}; the costliest line is {place(*lines['file', 'line'].row(0))} ({share:.0%})."
    )
