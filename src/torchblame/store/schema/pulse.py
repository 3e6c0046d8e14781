"""What is known of the whole run, between windows too."""

from enum import IntEnum

# The id of a note: the samples lean toward operators, where the loop gives up the GIL.
UNCHECKED_PYTHON = "python-time-unchecked"


class StretchKind(IntEnum):
    USUAL = 0  # steps that were not observed
    OBSERVED = 1  # steps that recording has slowed
    WARMUP = 2
    LONG = 3  # one step much longer than its neighbours; several, where there were very many
    BETWEEN = 4  # time between steps
    # One unbroken piece of time that no step had claimed when it was written: start-up, the first
    # step, exit, or the beginning of a very long step. The table `steps` says which.
    UNPLACED = 5
    SET_UP = 6  # torchblame's own, before `ProcessMeta.start_ns`


TABLES: dict[str, dict[str, str]] = {
    # Every moment of the run is in one stretch. Those of different kinds interleave, so `total_ns`
    # may be less than the span, and `steps` fewer than the numbers say. They grow with the run.
    "stretches": {
        "id": "int32",
        "kind": "int8",  # StretchKind
        "stage": "string",  # empty without steps
        "thread": "int64",  # the one that runs the loop
        "first_step": "int64",
        "last_step": "int64",
        "steps": "int64",
        "start_ns": "int64",
        "end_ns": "int64",
        "total_ns": "int64",
        "usual_ns": "int64",  # for a single long step, its neighbours' median; else NONE
    },
    # Where each thread was seen in a stretch, inside operators too. Stacks name no modules. In a
    # stretch with very many, a rare stack counts as its parent, and a rare thread as NONE.
    "pulse_counts": {
        "stretch": "int32",
        "thread": "int64",
        "stack": "int32",
        "total_ns": "int64",  # the time that its samples stand for
        "samples": "int64",
        "visits": "int64",  # those of them that followed a sample of another stack
    },
    # The process's resident size, and the sum of its DataLoader workers'.
    "resident": {
        "time_ns": "int64",
        "bytes": "int64",
        "highest_bytes": "int64",  # of the readings since the previous row
        "workers": "int32",
        "workers_bytes": "int64",
    },
}
