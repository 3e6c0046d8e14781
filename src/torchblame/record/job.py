"""This process's place in a distributed job. Reads it; never talks to another rank."""

import hashlib
import os
import sys

from torchblame.store.layout import ELASTIC_JOB

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank_from_environment() -> tuple[int, int] | None:
    for rank_key, size_key in _RANK_VARIABLES:
        rank, size = os.environ.get(rank_key, ""), os.environ.get(size_key, "")
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return None


def rank_from_process_group() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def is_first_rank() -> bool:
    """True outside a distributed job too."""
    place = rank_from_environment()
    return place is None or place[0] == 0


def shared_launch_id() -> str | None:
    """An id on which the ranks of a job agree, through torchrun's restarts; None outside a job.

    A restart by hand may have the same one. It names the default folder.
    """
    place = rank_from_environment()
    get = os.environ.get
    if not place:
        return _spawning_parent()
    if get("TORCHELASTIC_RUN_ID", "none") != "none":
        return _digest(get("TORCHELASTIC_RUN_ID"))
    if (agent := torchrun_agent()) and get("LOCAL_WORLD_SIZE") == get("WORLD_SIZE"):
        return agent
    if place[1] < 2:
        return None
    if get("SLURM_STEP_ID") and not get("RANK"):
        return _digest(get("SLURM_JOB_ID"), get("SLURM_STEP_ID"), get("SLURM_RESTART_COUNT"))
    return _digest(get("MASTER_PORT"), place[1])


def torchrun_agent() -> str | None:
    """Names the torchrun that started this rank, and will restart it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    # It is <the agent's own folder>/attempt_N/<local rank>/error.json.
    folder, attempt, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")
    return _digest(_host(), folder if attempt else os.getppid())


def process_series(launch: str) -> str:
    """The same after an exec, and after a restart by torchrun. `launch` never repeats."""
    return torchrun_agent() or _digest(launch, _host(), os.getpid())


def job_name() -> str:
    """What the ranks of one job have in common on every host; empty if the environment is silent.

    A later start of the job may have the same name.
    """
    if not rank_from_environment():
        return ""
    if (name := os.environ.get("TORCHELASTIC_RUN_ID", "none")) != "none":
        return f"{ELASTIC_JOB}{_digest(name)}"
    return os.environ.get("MASTER_PORT", "")


def _spawning_parent() -> str | None:
    """Ranks from `mp.spawn` have no variables, but all of a parent's children have its key."""
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and multiprocessing.parent_process()):
        return None
    process = multiprocessing.current_process()
    spawn = sys.modules.get("torch.multiprocessing.spawn")
    by_spawn = spawn and getattr(process, "_target", None) is getattr(spawn, "_wrap", False)
    return _digest(bytes(process.authkey)) if by_spawn or rank_from_process_group() else None


def _host() -> str:
    return os.uname().nodename if hasattr(os, "uname") else ""


def _digest(*marks: object) -> str:
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:10]
