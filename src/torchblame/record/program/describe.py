"""Fills in what a recording says about its process, machine, optimizers and loaders."""

import contextlib
import inspect
import os
import platform
import sys
import time
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchblame._version import __version__
from torchblame.record.settings import Settings
from torchblame.store.layout import unique_name
from torchblame.store.meta import ProcessMeta

Facts = dict[str, str | int | bool | None]

_MOST_LISTED = 32


def new_meta(settings: Settings, role: Literal["main", "worker"]) -> ProcessMeta:
    return ProcessMeta(
        id=f"{role}-{unique_name()}",
        recorder="native",
        role=role,
        run_id=settings.run_id,
        shapes=settings.shapes,
        schedule=settings.schedule,
        start_ns=time.perf_counter_ns(),
        epoch_offset_ns=time.time_ns() - time.perf_counter_ns(),
        host=platform.node(),
        pid=os.getpid(),
        argv=[_encodable(word) for word in sys.argv],
        cwd=_encodable(os.getcwd()),
        versions={
            "torchblame": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        cpu=_processor(),
        cpu_count=(
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        ),
    )


def add_torch_state(meta: ProcessMeta) -> None:
    """Once the program has chosen: asking for the thread count early would fix it."""
    meta.argv = [_encodable(word) for word in sys.argv]
    meta.torch_threads = torch.get_num_threads()
    if torch.cuda.is_initialized():
        index = torch.cuda.current_device()
        meta.devices = {f"cuda:{index}": torch.cuda.get_device_name(index)}


def add_optimizer(meta: ProcessMeta, optimizer: Optimizer) -> None:
    groups = optimizer.param_groups
    tensors = [tensor for group in groups for tensor in group["params"]]
    first = groups[0] if groups else {}
    facts: Facts = {
        "class": type(optimizer).__name__,
        "foreach": None if first.get("foreach") is None else bool(first["foreach"]),
        "fused": None if first.get("fused") is None else bool(first["fused"]),
        "supports_fused": "fused" in inspect.signature(type(optimizer).__init__).parameters,
        "device": tensors[0].device.type if tensors else None,
        "tensors": len(tensors),
    }
    _add_once(meta.optimizers, facts)


def add_loader(meta: ProcessMeta, loader: DataLoader[Any]) -> None:
    facts: Facts = {
        "dataset": type(loader.dataset).__name__,
        "num_workers": int(loader.num_workers),
        "batch_size": None if loader.batch_size is None else int(loader.batch_size),
        "persistent_workers": bool(loader.persistent_workers),
    }
    _add_once(meta.loaders, facts)


def _add_once(listed: list[Facts], facts: Facts) -> None:
    if facts not in listed and len(listed) < _MOST_LISTED:
        listed.append(facts)


def _encodable(text: object) -> str:
    return str(text).encode("utf-8", "backslashreplace").decode()


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as cpus:
        for line in cpus:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
