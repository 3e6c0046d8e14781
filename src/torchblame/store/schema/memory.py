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


TABLES: dict[str, dict[str, str]] = {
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
}
