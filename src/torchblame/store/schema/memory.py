"""What memory was in use."""

from enum import IntEnum

# Between windows, a "whole" ledger follows only blocks of this size or more.
LARGE_BLOCK_BYTES = 64 * 1024


class Role(IntEnum):
    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER_STATE = 2
    BUFFER = 3
    CUBLAS_WORKSPACE = 4


class Growth(IntEnum):
    """What was seen to pile up, and so what the row's stack is."""

    PYTHON_OBJECTS = 0  # where they were made
    NUMPY_ARRAYS = 1  # likewise
    CONTAINER = 2  # where a list, dict, set or deque is added to
    GRAPH = 3  # where a tensor is made from its own earlier value, and so from that one's graph
    NOTHING = 4  # a probe's only row, with no stack


TABLES: dict[str, dict[str, str]] = {
    # A ledger of tensor memory: `bytes` is negative for a free. Where `ledger` is "whole" (CPU
    # only), it also has, with their true times, the later frees of all blocks in it, and the
    # large blocks that were allocated between windows and lived into one or to the run's peak.
    # Blocks that are older than the recorder enter it at its start, with no stack.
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
    # A GPU has one more, at the run's end, if its peak rose after the last step.
    "step_memory": {
        "time_ns": "int64",
        "device": "int32",
        "live_bytes": "int64",  # tensors; between windows, small CPU blocks are left out
        "peak_bytes": "int64",
        "peak_stack": "int32",  # the allocation that set the step's peak
        "reserved_bytes": "int64",  # on the CPU, the process's resident size
    },
    # Stretches of steps, each a sixteenth of the run so far: the least memory held at a step's end.
    "memory_floors": {
        "time_ns": "int64",  # the end of the stretch
        "steps": "int64",  # of all stages, by then
        "own_bytes": "int64",  # resident, and backed by no file
        "mapped_bytes": "int64",  # the rest of the resident size, at the stretch's end
        "held_bytes": "int64",  # `own_bytes` at the stretch's end, less malloc's free room
    },
    # What counts against the host's limit, further and further apart.
    "host_memory": {
        "time_ns": "int64",
        "own_bytes": "int64",
        "workers_bytes": "int64",  # DataLoader workers' private memory
        "limit_bytes": "int64",
        "available_bytes": "int64",  # what is left of it, with other processes' use taken off
        "limit_of": "string",  # "machine", "cgroup" or "setting"
    },
    # What grew during a probe: a few steps that were looked at closely, once memory had climbed.
    "growth": {
        "time_ns": "int64",  # the probe's end
        "steps": "int64",
        "kind": "int8",  # Growth
        "stack": "int32",
        "bytes": "int64",  # over all of those steps; NONE for a graph
        "items": "int64",  # a container's new items, or a graph's new nodes
        "variable": "string",
        # A tensor that a container was given last, by which the line that made it is found.
        "device": "int32",
        "address": "int64",
        "tensor_bytes": "int64",  # the part of `bytes` that is tensors
    },
    # Garbage collections that freed tensors: how many Python objects, not storages.
    "collections": {"time_ns": "int64", "end_ns": "int64", "tensors": "int64"},
    # How many autograd nodes a step built, where that is far from the previous row's figure.
    # The last row is of the time after the last step.
    "graph_nodes": {"time_ns": "int64", "nodes": "int64"},
    # A forked worker that has copied much of its parent's memory: its last row has the total.
    "worker_copies": {
        "time_ns": "int64",
        "pid": "int64",
        "worker": "int32",
        "batches": "int64",
        "bytes": "int64",
        "stack": "int32",  # where most of a traced batch's pages were copied
    },
}
