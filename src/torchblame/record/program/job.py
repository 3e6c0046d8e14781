"""This process's place in a distributed job. Reads it; never talks to another rank."""

import hashlib
import os
import sys
from pathlib import Path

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


def shared_launch_id() -> str | None:
    """An id on which the ranks of one start of a job agree; None outside such a job."""
    place = rank_from_environment()
    if not place or place[1] < 2:
        return None
    get = os.environ.get
    if get("TORCHELASTIC_RUN_ID", "none") != "none":
        marks = [get("TORCHELASTIC_RUN_ID"), get("TORCHELASTIC_RESTART_COUNT"), get("MASTER_PORT")]
    elif error_file := get("TORCHELASTIC_ERROR_FILE"):
        marks = [str(Path(error_file).parent.parent)]  # the agent's folder for this attempt
    elif get("SLURM_STEP_ID"):
        marks = [get("SLURM_JOB_ID"), get("SLURM_STEP_ID"), get("SLURM_RESTART_COUNT")]
    else:
        marks = [get("MASTER_ADDR"), get("MASTER_PORT"), str(os.getppid())]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:10]


def job_name() -> str:
    """What the ranks of one job have in common on every host; empty if the environment is silent.

    A later start of the job may have the same name.
    """
    if not rank_from_environment():
        return ""
    if (name := os.environ.get("TORCHELASTIC_RUN_ID", "none")) != "none":
        return f"{ELASTIC_JOB}{_digest(name)}"
    return os.environ.get("MASTER_PORT", "")


def _digest(*marks: object) -> str:
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:10]
