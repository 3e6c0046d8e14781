"""What the host did in observed steps."""

from enum import IntEnum


class OpKind(IntEnum):
    OPERATOR = 0  # also a custom Function's forward, and a compiled region
    BACKWARD_NODE = 1  # `MmBackward0`; carries the sequence number
    BACKWARD_TASK = 2  # `autograd::engine::evaluate_function: …`, around a node and its hooks
    SCRIPT_FUNCTION = 3  # a TorchScript function, around the operators it runs


class SpanKind(IntEnum):
    REGION = 0  # `torchblame.region`
    ANNOTATION = 1  # `record_function`, torch's own too: `Optimizer.step#…`, `gloo:all_reduce`
    FETCH = 2  # the loop gets a batch; in a worker, the making of one batch
    COMPILE = 3  # torch.compile at work
    GC = 4  # a full garbage collection
    OWN = 5  # torchblame's own work inside a step, which no line is blamed for


TABLES: dict[str, dict[str, str]] = {
    "ops": {
        "thread": "int64",
        "name": "int32",
        "kind": "int8",  # OpKind
        "start_ns": "int64",
        "dur_ns": "int64",
        # The thread's own stack when the operator began. NONE where `lines` is "traced" (it is
        # then the sample that covers `start_ns`) or "none", and on a thread with no Python.
        "stack": "int32",
        # Forward: the operator may have made autograd nodes `seq` to `seq + seq_count - 1`; of
        # several that claim a node, the one that starts last made it. BACKWARD_NODE: its own
        # number, with a `seq_count` of 0. Otherwise NONE and 0.
        "seq": "int64",
        "seq_count": "int32",
        # Autograd's id for the thread that numbered `seq`. NONE on forward operators where the
        # source doesn't give it (Chrome traces); `seq` alone then decides.
        "seq_thread": "int32",
        "shapes": "int32",  # names: JSON, one list of sizes for each input, [] if not a tensor
        "values": "int32",  # names: JSON, each input's number, bool or list of them, else null
        "dtypes": "int32",  # names: JSON, each input's type, such as "float32"; "" if not a tensor
    },
    # One row for each call of a module. `stack` ends in the frame that carries the module.
    "module_calls": {"thread": "int64", "time_ns": "int64", "stack": "int32"},
    # Where a thread's Python was. Where `lines` is "traced", these are exact, disjoint intervals
    # that run on through operators. Where it is "sampled", the stack was seen at `start_ns`, and
    # `dur_ns` is the time since the sampler's previous tick; a thread inside an operator is
    # sampled only while that operator runs Python of its own (a hook, a custom Function).
    "samples": {"thread": "int64", "start_ns": "int64", "dur_ns": "int64", "stack": "int32"},
    # Named intervals that need not nest. FETCH: `name` is the dataset's class, and `key` is the
    # same in the loop and in the workers of one DataLoader iterator (NONE without workers). The
    # start and the end of an iteration are FETCH spans too, with an empty name.
    # REGION and ANNOTATION exist in observed steps only; COMPILE and GC in every step.
    "spans": {
        "thread": "int64",
        "kind": "int8",  # SpanKind
        "name": "int32",
        "start_ns": "int64",
        "dur_ns": "int64",
        "stack": "int32",
        "key": "int64",
    },
    # In an export: how many steps of its run each step stood for, where that was not one.
    # `time_ns` is the step's `end_ns`.
    "step_weights": {"time_ns": "int64", "trillionths": "int64"},
}
