"""Tensors wait in reference cycles for the garbage collector."""

from collections.abc import Iterator

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.model.wording import amount

ID = "reference-cycle"

_LEAST_WAITING_BYTES = 8 * 2**20


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    devices = run.memory.ranks if run.memory else []
    cycles = [(cycle, device) for device in devices for cycle in device.cycles.to_dicts()]
    said = set()
    for cycle, device in sorted(cycles, key=lambda pair: -pair[0]["waiting_bytes"]):
        place = cycle["file"], cycle["line"]
        if cycle["waiting_bytes"] < _LEAST_WAITING_BYTES or place in said:
            continue
        said.add(place)
        yield Finding(
            f"This line's tensors, {amount(cycle['step_bytes'])} a step on {device.device}, live "
            f"until a garbage collection: one freed {amount(cycle['waiting_bytes'])} at once.",
            "An object that holds them refers back to itself, or is an exception that was kept. "
            "Break the cycle, with `weakref` or by clearing the attribute.",
            *place,
            facts.module_of(*place),
            device.rank if run.ranks.height > 1 else None,
            saving_bytes=cycle["step_bytes"],
        )
