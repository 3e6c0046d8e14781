"""Reads an out-of-memory error from the exception that ended the program."""

import re
import traceback
import types

import torch

from torchblame.record.device.devices import cuda_is_awake, name_of_failed_device
from torchblame.record.program.objects import is_a
from torchblame.record.protocols import Naming
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_REQUEST = re.compile(rf"allocate (\d+(?:\.\d+)?) ({'|'.join(_UNITS)})")
_CUDA_ERROR_MEMORY_ALLOCATION = 2
# These raise a plain RuntimeError, so nothing but its text tells it from any other.
_CPU_ALLOCATOR = "DefaultCPUAllocator: "
_UNTYPED = (_CPU_ALLOCATOR, "MPS backend out of memory", "CUDA error: out of memory")
_PLAIN_VALUES = (str, int, float, bytes, bool, type(None))


def describe(error: BaseException) -> str:
    """Its class and first line, without running a `__str__` or `__repr__` of the program's."""
    kind = type(error)
    name = kind.__qualname__
    if kind.__module__ not in ("__main__", "builtins"):
        name = f"{kind.__module__}.{name}"
    args: tuple[object, ...] = vars(BaseException)["args"].__get__(error)
    plain = [arg for arg in args if any(type(arg) is value for value in _PLAIN_VALUES)]
    is_built_in = type(kind.__str__) is types.WrapperDescriptorType and len(plain) == len(args)
    text = str(error) if is_built_in else ", ".join(map(str, plain))
    return f"{name}: {text}".strip().partition("\n")[0].removesuffix(":")[:500]


def is_out_of_memory(error: BaseException) -> bool:
    if is_a(error, MemoryError) or is_a(error, torch.cuda.OutOfMemoryError):
        return True
    if type(error) is getattr(torch, "AcceleratorError", None) and "error_code" in vars(error):
        return bool(vars(error)["error_code"] == _CUDA_ERROR_MEMORY_ALLOCATION)
    from_torch = type(error) in (RuntimeError, getattr(torch, "AcceleratorError", None))
    return from_torch and any(text in describe(error) for text in _UNTYPED)


def note_out_of_memory(
    error: BaseException, now_ns: int, observer: Naming, rows: Rows, sees_cpu_failures: bool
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
    device = name_of_failed_device(message) if _is_on_device(error) else "cpu"
    rows["ooms"].append((now_ns, observer.name(device), size, stack, message))


def _is_on_device(error: BaseException) -> bool:
    on_host = is_a(error, MemoryError) or _CPU_ALLOCATOR in describe(error)
    return cuda_is_awake() and not on_host
