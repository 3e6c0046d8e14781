"""The call tree for flame graph tools: folded stacks, and speedscope's format."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from torchblame._version import __version__
from torchblame.analysis.model.run import Run
from torchblame.analysis.time.call_tree import CallTree, Node, call_tree
from torchblame.errors import printable
from torchblame.report.exports.naming import script_name
from torchblame.report.output import write_chunks
from torchblame.report.title import title_of

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def write_folded(run: Run, target: Path, device: bool) -> None:
    """A line for each stack, with its microseconds."""
    tree = call_tree(run, every_frame=True)
    # The format has no escapes: a semicolon ends a frame, and a line break a stack.
    labels = [printable(_label(node)).replace(";", ",") for node in tree.nodes]
    stacks: dict[str, float] = defaultdict(float)
    for path, ms in _samples(tree, tree.device_ms if device else tree.host_ms):
        stacks[";".join(labels[id] for id in path)] += ms * 1000
    lines = (
        f"{stack} {round(micros)}\n" for stack, micros in sorted(stacks.items()) if round(micros)
    )
    write_chunks((line.encode() for line in lines), target)


def write_speedscope(run: Run, target: Path) -> None:
    """One profile of the host's time, and one of the device's where there is any."""
    tree = call_tree(run, every_frame=True)
    frames: dict[tuple[str, str | None, int | None], int] = {}
    frame_of = [frames.setdefault(_frame(node), len(frames)) for node in tree.nodes]
    profiles = []
    for name, costs in (("host", tree.host_ms), ("device", tree.device_ms)):
        samples = list(_samples(tree, costs))
        if samples or name == "host":
            weights = [round(ms, 6) for _, ms in samples]
            profile: dict[str, Any] = {"type": "sampled", "name": name, "unit": "milliseconds"}
            profile |= {"startValue": 0, "endValue": round(sum(weights), 6), "weights": weights}
            profile["samples"] = [[frame_of[id] for id in path] for path, _ in samples]
            profiles.append(profile)
    shared = [
        {"name": name, "file": file, "line": line} if file else {"name": name}
        for name, file, line in frames
    ]
    document = {
        "$schema": _SCHEMA,
        "exporter": f"torchblame {__version__}",
        "name": "".join(script_name(run.metas[0])) or title_of(run),
        "shared": {"frames": shared},
        "profiles": profiles,
    }
    write_chunks([msgspec.json.encode(document)], target)


def _samples(tree: CallTree, costs: list[float]) -> Iterator[tuple[list[int], float]]:
    """In the tree's order, so that a viewer which keeps the order draws each frame once."""
    yield from sorted((tree.path(id) or [id], ms) for id, ms in enumerate(costs) if ms > 0)


def _frame(node: Node) -> tuple[str, str | None, int | None]:
    if node.kind in ("user", "library"):
        file = (node.file or "").replace("\\", "/").rpartition("/")[2]
        return f"{node.name} ({file}:{node.line})", node.file, node.line
    return _label(node), None, None


def _label(node: Node) -> str:
    if node.kind in ("user", "library"):
        return f"{node.name} ({node.file}:{node.line})"
    return f"nn.Module: {node.name}" if node.kind == "module" else node.name
