"""The loop's steps, and warnings for the report."""

TABLES: dict[str, dict[str, str]] = {
    # Where the system counts it: the loop thread's time on a core, and waiting for one, since the
    # previous step's end. `time_ns` is the step's `end_ns`.
    "step_cpu": {"time_ns": "int64", "running_ns": "int64", "queued_ns": "int64"},
    # How long a fixed piece of work took at a step's end (`time_ns`), every 20 ms at most.
    "speed_probes": {"time_ns": "int64", "dur_ns": "int64"},
    # Each call of Transformers' `generate` whose tokens are steps. Tokens are counted for one
    # sequence, padding included.
    "generations": {
        "start_ns": "int64",
        "end_ns": "int64",
        "sequences": "int64",
        "prompt_tokens": "int64",
        "new_tokens": "int64",
    },
    # From --phase: all time under this function belongs to this phase.
    "phase_functions": {"phase": "string", "file": "string", "function": "string"},
    "notes": {"id": "string", "message": "string"},
    # Steps never overlap. Time between them (evaluation set-up, our own work) is in no step.
    "steps": {
        "stage": "string",  # train, validate, test, predict, rollout, prefill, decode
        "step": "int64",  # counts from 0 within the stage
        "thread": "int64",  # the thread that runs the loop
        "start_ns": "int64",
        "end_ns": "int64",
        # What ended it: one of the ways in docs/steps.md, "trace", "run" (the whole run, for want
        # of steps) or "error" (an exception cut it short, so it doesn't count as a step).
        "found_by": "string",
        "open_start": "int8",  # 1: `start_ns` is the recorder's start, so start-up is inside
        "warmup": "int8",  # 1: one of the first steps, or compiling; shown apart
        "observed": "int8",  # 1: its events were all captured
        "recorded": "int8",  # 1: observed, and chosen by the schedule
        "device": "int8",  # 1: device activity was collected
    },
}
