"""Finds the blocks that torch keeps for cuBLAS: one for each thread and stream that multiplies."""

from collections.abc import Iterator

import torch

from torchblame.record.hooking.shield import suppress
from torchblame.record.program.objects import gradient_of, storages_of
from torchblame.record.program.reach import reachable

# Where torch can't be asked: the default, Hopper's (also `:4096:8`), cuBLASLt's, and `:16:8`.
_USUAL_BYTES = {(8 << 20) + (128 << 10), 32 << 20, 1 << 20, 128 << 10}
_SIZE_GETTERS = ("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize")


def cublas_workspaces() -> list[tuple[int, int, int]]:
    """Each one's device, address and size. They are known by their size, and by being no tensor."""
    getters = [getattr(torch._C, name) for name in _SIZE_GETTERS if hasattr(torch._C, name)]
    sizes = {getter() for getter in getters} or _USUAL_BYTES
    found = [block for block in _live_blocks() if block[2] in sizes]
    if not found:
        return []
    tensors = [held for tensor in reachable(torch.Tensor) for held in (tensor, gradient_of(tensor))]
    taken = {storage.data_ptr() for storage in storages_of(tensors)}
    return [block for block in found if block[1] not in taken]


def _live_blocks() -> Iterator[tuple[int, int, int]]:
    segments = []
    # With the program's own history of allocations on, a snapshot takes seconds.
    with suppress(RuntimeError):  # only the caching allocator takes snapshots
        if torch.cuda.get_allocator_backend() == "native" and not torch._C._cuda_isHistoryEnabled():
            segments = torch.cuda.memory_snapshot()
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                yield segment["device"], address, block["requested_size"]
            address += block["size"]
