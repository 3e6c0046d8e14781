"""The few figures that `log=True` sends to a framework's logger."""

import json

from torchblame.api import profile


def headline_figures(profiler: profile, stage: str) -> dict[str, float]:
    """What was not measured is left out."""
    report = json.loads(profiler.summary("--stage", stage, "--json"))
    steps, recorded = report["steps"], report["steps"]["recorded"]
    phases = report["phases"] if recorded else []
    figures = {
        "step_ms": steps["median_ms"],
        **{f"{phase['name']}_ms": phase["total_ms"] / recorded for phase in phases},
        **{
            f"peak_bytes_{device.replace(':', '')}": memory["peak_bytes"]
            for device, memory in (report["memory"] or {}).items()
        },
        "findings": len(report["findings"]),
    }
    prefix = "torchblame/" if stage == "train" else f"torchblame/{stage}_"
    return {prefix + name: value for name, value in figures.items() if value is not None}
