"""What an out-of-memory report ends with."""

import re

from torchblame.analysis.memory.results import OutOfMemory
from torchblame.analysis.model.run import Run
from torchblame.errors import TorchblameError

_CAPACITY = re.compile(r"total capacity of ([1-9][\d.]* \w+)")
_STEPS = 7  # to the end of the first window


def advice(run: Run) -> str | None:
    """In plain sentences. None if the run did not run out of memory."""
    if not run.memory or not run.memory.out_of_memory:
        return None
    failure = run.memory.out_of_memory[0]
    if failure.at.step is None:
        return None  # no batch was being worked on
    if failure.at.stage != run.stage:
        return _how_to_plan(failure, f" --stage {failure.at.stage}")
    # The planner takes a while to load, and few reports need it.
    from torchblame.analysis.plan.failed_step import from_earlier_step

    try:
        return from_earlier_step(run, failure) or _how_to_plan(failure)
    except TorchblameError:
        return _how_to_plan(failure)


def _how_to_plan(failure: OutOfMemory, options: str = "") -> str:
    capacity = _CAPACITY.search(failure.message)
    stop = "" if options else f" --stop-after {_STEPS}"
    size = capacity[1].replace(".00", "").replace(" ", "") if capacity else "SIZE"
    return (
        "For the largest batch that fits, or what to checkpoint to keep this one, record a small "
        f"batch with `torchblame run{stop}`, then ask "
        f"`torchblame plan{options} --memory {size} --batch N`."
    )
