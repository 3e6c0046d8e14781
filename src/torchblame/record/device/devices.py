"""Which devices the program uses. Nothing here wakes the driver or makes a context."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable

import torch

from torchblame.record.hooking.shield import suppress

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")
_FULL_GPU = re.compile(r"GPU (\d+) has a total")

cuda_is_awake: Callable[[], bool] = torch.cuda.is_initialized


def has_context(device: int) -> bool:
    return bool(vars(torch._C)["_cuda_hasPrimaryContext"](device))  # only CUDA builds have it


def gpus_in_use() -> list[int]:
    """Those with a context. Making one on another would take hundreds of MB from its owner."""
    if not cuda_is_awake():
        return []
    return list(filter(has_context, range(torch.cuda.device_count())))


def has_gpu() -> bool:
    if cuda_is_awake():
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda._is_compiled() and not hidden and _has_driver()


@functools.cache
def _has_driver() -> bool:
    if sys.platform != "linux" or any(map(os.path.exists, _DRIVER_FILES)):
        return True
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD))
    return False


def product_names(places: Iterable[str]) -> dict[str, str]:
    """For each device in use, such as "cuda:1". `places` are where the program has tensors."""
    names = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in gpus_in_use()}
    for place in places:
        kind, _, number = place.partition(":")  # the program's TorchFunctionMode sees torch.device
        index = int(number or 0)
        if kind == "xpu" and torch.xpu.is_initialized():
            names[f"xpu:{index}"] = torch.xpu.get_device_name(index)
        elif kind not in ("cpu", "cuda", "meta"):
            names[f"{kind}:{index}"] = kind.upper()
    return names


def sizes_and_capabilities() -> tuple[dict[str, int], dict[str, int]]:
    """Of the GPUs in use. AMD's numbers mean something else, so they have no capability."""
    gpus = {f"cuda:{index}": torch.cuda.get_device_properties(index) for index in gpus_in_use()}
    sizes = {name: gpu.total_memory for name, gpu in gpus.items()}
    return sizes, {name: gpu.major for name, gpu in gpus.items() if not torch.version.hip}


def name_of_failed_device(message: str) -> str:
    """The GPU of an out-of-memory error, which has it only in its text."""
    if named := _FULL_GPU.search(message):
        return f"cuda:{named[1]}"
    used, current = gpus_in_use(), torch.cuda.current_device()
    return f"cuda:{current if current in used or not used else used[0]}"
