"""Fills in what a recording says about its process, machine, optimizers and loaders."""

import inspect
import os
import platform
import sys
import time
from typing import Any, Literal

import numpy as np
import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchblame._version import __version__
from torchblame.record.hooking.shield import suppress
from torchblame.record.job import job_name
from torchblame.record.program.cores import bound_cores, usable_cores
from torchblame.record.program.objects import attributes, parameters_of, storages_of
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
        series=settings.series,
        job=job_name(),
        shapes=settings.shapes,
        schedule=settings.schedule,
        start_ns=time.perf_counter_ns(),
        epoch_offset_ns=time.time_ns() - time.perf_counter_ns(),
        host=platform.node(),
        pid=os.getpid(),
        argv=_command_line(),
        cwd=encodable(os.getcwd()),
        versions={
            "torchblame": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        cpu=_processor(),
        cpu_count=usable_cores(),
        bound_to=bound_cores(),
        local_ranks=int(local)
        if (local := os.getenv("LOCAL_WORLD_SIZE", "")).isdecimal()
        else None,
    )


def add_torch_state(meta: ProcessMeta) -> None:
    """Once the program has chosen: asking for the thread count early would fix it."""
    meta.argv = _command_line()
    meta.torch_threads = torch.get_num_threads()
    meta.torch_settings |= {
        "threads": meta.torch_threads,
        "anomaly_detection": torch.is_anomaly_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_benchmark": bool(torch._C._get_cudnn_benchmark()),
    }
    with suppress(RuntimeError):  # torch refuses to say once its two kinds of switch are mixed
        meta.torch_settings["float32_matmul_precision"] = torch.get_float32_matmul_precision()


def add_optimizer(meta: ProcessMeta, optimizer: Optimizer) -> None:
    tensors = parameters_of(optimizer)
    first = dict(next(iter(attributes(optimizer).get("param_groups", ())), {}))
    storage = next(storages_of(tensors[:1]), None)
    facts: Facts = {
        "class": type(optimizer).__name__,
        "foreach": _plain(first.get("foreach")),
        "fused": _plain(first.get("fused")),
        "supports_fused": "fused" in inspect.signature(type(optimizer).__init__).parameters,
        "device": None if storage is None else storage.device.type,
        "tensors": len(tensors),
    }
    _add_once(meta.optimizers, facts)


def add_loader(meta: ProcessMeta, loader: DataLoader[Any]) -> None:
    own = attributes(loader)
    facts: Facts = {
        "dataset": type(own.get("dataset")).__name__,
        "num_workers": _plain(own.get("num_workers")),
        "batch_size": _plain(own.get("batch_size")),
        "persistent_workers": bool(_plain(own.get("persistent_workers"))),
        "pin_memory": bool(_plain(own.get("pin_memory"))),
    }
    _add_once(meta.loaders, facts)


def _command_line() -> list[str]:
    """A notebook kernel's own says nothing of what it runs."""
    in_kernel = sys.argv and sys.argv[0].endswith("kernel_launcher.py")
    return ["notebook"] if in_kernel else [encodable(word) for word in sys.argv]


def _plain(setting: Any) -> int | bool | None:
    """Converting any other object would call its code."""
    if type(setting) is bool:
        return setting
    return int(setting) if issubclass(type(setting), np.integer) or type(setting) is int else None


def _add_once(listed: list[Facts], facts: Facts) -> None:
    if facts not in listed and len(listed) < _MOST_LISTED:
        listed.append(facts)


def encodable(text: object) -> str:
    return str(text).encode("utf-8", "backslashreplace").decode()


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as cpus:
        for line in cpus:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
