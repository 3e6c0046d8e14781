"""Reads an out-of-memory error from the exception that ended the program."""

import re
import traceback

import torch

from torchblame.record.observers.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_REQUEST = re.compile(rf"allocate (\d+(?:\.\d+)?) ({'|'.join(_UNITS)})")
_CPU_ALLOCATOR = "DefaultCPUAllocator"


def describe(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip().partition("\n")[0][:500]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    text = describe(error)
    return isinstance(error, RuntimeError) and (_CPU_ALLOCATOR in text or "out of memory" in text)


def note_out_of_memory(
    error: BaseException, now_ns: int, observer: Observer, rows: Rows, sees_cpu_failures: bool
) -> None:
    message = describe(error)
    if sees_cpu_failures and _CPU_ALLOCATOR in message:
        return
    stack = NONE
    for frame, line in traceback.walk_tb(error.__traceback__):
        code, module = frame.f_code, NONE
        if code is torch.nn.Module._call_impl.__code__ and "self" in frame.f_locals:
            module = observer.module_id(frame.f_locals["self"])
        stack = observer.child_stack(stack, code.co_filename, code.co_qualname, line or 0, module)
    request = _REQUEST.search(message)
    size = int(float(request[1]) * _UNITS[request[2]]) if request else NONE
    device = f"cuda:{torch.cuda.current_device()}" if _is_on_device(error) else "cpu"
    rows["ooms"].append((now_ns, observer.name(device), size, stack, message))


def _is_on_device(error: BaseException) -> bool:
    on_host = isinstance(error, MemoryError) or _CPU_ALLOCATOR in describe(error)
    return torch.cuda.is_initialized() and not on_host
