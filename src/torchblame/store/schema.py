"""The tables of one process, as recorders and importers produce them.

The tables hold raw facts. Nesting, backward links, blame and phases are worked out when reading.
Ids are local to the process, and `NONE` stands for a missing id or number. Times are integer
nanoseconds on the process's own monotonic clock. Rows come in no particular order.
"""

import re
from enum import IntEnum

FORMAT_VERSION = 1
NONE = -1
# Between windows, a "whole" ledger follows only blocks of this size or more.
LARGE_BLOCK_BYTES = 64 * 1024
# The file of the frame that enters a module inside a compiled graph; see `graph_lines`.
COMPILED_MODULE_MARKER = "<torch.compile>"
# Dynamo's name for the rest of a function, after one graph break or more.
RESUMED_FUNCTION = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")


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


class FrameKind(IntEnum):
    PYTHON = 0
    SCRIPT = 1  # inside TorchScript
    FUNCTION_START = 2  # imported: `line` is only the function's first line
    BUILTIN = 3  # imported: a C function or a module marker, with no source


class KernelKind(IntEnum):
    KERNEL = 0
    COPY = 1
    FILL = 2


class Role(IntEnum):
    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER_STATE = 2
    BUFFER = 3


# Ids come before the tables that use them, and steps last. A step's row is never written before
# its events.
TABLES: dict[str, dict[str, str]] = {
    # Operator, kernel, span and device names, and shapes.
    "names": {"id": "int32", "text": "string"},
    "sources": {
        "file": "string",
        "text": "string",  # empty when it could not be read
        # "" for the user's code, "stdlib", or the top-level name of an installed package.
        "package": "string",
    },
    "frames": {
        "id": "int32",
        "file": "string",
        "function": "string",  # qualified: `Block.forward`
        "line": "int32",
        "kind": "int8",  # FrameKind
    },
    "modules": {"id": "int32", "root": "string", "path": "string", "class": "string"},
    # A tree of call paths; a parent's id is below its children's. Stacks end at the first frame of
    # torch.compile's compiler, whose own operators are not recorded.
    "stacks": {
        "id": "int32",
        "parent": "int32",
        "frame": "int32",
        "module": "int32",  # set on the frame that enters the module (`Module._call_impl`)
    },
    # A thread may be listed again; the last row holds.
    "threads": {"thread": "int64", "name": "string"},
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
    # One row for each compilation by torch.compile. `reason` is the failed guard of a recompile.
    "compiles": {
        "time_ns": "int64",
        "dur_ns": "int64",
        "file": "string",
        "line": "int32",
        "function": "string",
        "reason": "string",
    },
    # With --compile-lines: one row for each call path that a line of a generated file stands for.
    # `stack` starts at the compiled function. In it, a marker frame's function is a module's class
    # and how that function reaches it: `Linear L['self'].head`. `weight` counts elements touched.
    "graph_lines": {"file": "string", "line": "int32", "stack": "int32", "weight": "int64"},
    # Calls of the device's runtime or driver on the host: launches, copies, synchronisations.
    "launches": {
        "thread": "int64",
        "name": "int32",
        "start_ns": "int64",
        "dur_ns": "int64",
        "correlation": "int64",
    },
    "kernels": {
        "device": "int32",
        "stream": "int64",
        "kind": "int8",  # KernelKind
        "name": "int32",
        "start_ns": "int64",
        "dur_ns": "int64",
        "correlation": "int64",
        "bytes": "int64",
    },
    # A ledger of tensor memory: `bytes` is negative for a free. Where `ledger` is "whole" (CPU
    # only), it also has, with their true times, the later frees of all blocks in it, and the
    # large blocks that were allocated between windows and lived into one. Blocks that are older
    # than the recorder enter it at its start, with no stack.
    "allocs": {
        "thread": "int64",
        "time_ns": "int64",
        "device": "int32",  # names: "cpu", "cuda:0"
        "address": "int64",
        "bytes": "int64",
        "stack": "int32",  # as in `ops`
        "total_bytes": "int64",  # the allocator's own totals after the event, where it has them
        "reserved_bytes": "int64",
    },
    # What the storage at an address was used for at that moment. A storage that is not in the
    # ledger (memory-mapped weights, or older than the window) still counts as live.
    "storages": {
        "time_ns": "int64",
        "device": "int32",
        "address": "int64",
        "bytes": "int64",
        "role": "int8",  # Role
        "module": "int32",  # the owner of the parameter or buffer
    },
    # A failed allocation, in any step. With a "whole" ledger, the ledger is up to date then.
    "ooms": {
        "time_ns": "int64",
        "device": "int32",
        "bytes": "int64",
        "stack": "int32",
        "message": "string",
    },
    # One row for each step and device, recorded or not; `time_ns` is the step's `end_ns`.
    "step_memory": {
        "time_ns": "int64",
        "device": "int32",
        "live_bytes": "int64",  # tensors; between windows, small CPU blocks are left out
        "peak_bytes": "int64",
        "peak_stack": "int32",  # the allocation that set the step's peak
        "reserved_bytes": "int64",  # on the CPU, the process's resident size
    },
    # Where the system counts it: the loop thread's time on a core, and waiting for one, since the
    # previous step's end. `time_ns` is the step's `end_ns`.
    "step_cpu": {"time_ns": "int64", "running_ns": "int64", "queued_ns": "int64"},
    "notes": {"id": "string", "message": "string"},
    # Steps never overlap. Time between them (evaluation set-up, our own work) is in no step.
    "steps": {
        "stage": "string",  # train, validate, test, predict
        "step": "int64",  # counts from 0 within the stage
        "thread": "int64",  # the thread that runs the loop
        "start_ns": "int64",
        "end_ns": "int64",
        # What ended it: "optimizer", "batch", "manual", "trace", "run" (the whole run, for want
        # of steps) or "error" (an exception cut it short, so it doesn't count as a step).
        "found_by": "string",
        "open_start": "int8",  # 1: `start_ns` is the recorder's start, so start-up is inside
        "warmup": "int8",  # 1: one of the first steps, or compiling; shown apart
        "observed": "int8",  # 1: its events were all captured
        "recorded": "int8",  # 1: observed, and chosen by the schedule
        "device": "int8",  # 1: device activity was collected
    },
}
