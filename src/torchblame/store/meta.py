"""What a recording says about one process, beside its tables."""

from typing import Literal

import msgspec

from torchblame.store.migration import FORMAT_VERSION


class ProcessMeta(msgspec.Struct, kw_only=True):
    format: int = FORMAT_VERSION
    id: str  # the process's folder; unique across hosts and restarts
    recorder: Literal["native", "portable", "kineto"]
    role: Literal["main", "worker"] = "main"
    parent: str | None = None  # a worker's main process, by id
    rank: int | None = None
    world_size: int | None = None
    run_id: str = ""  # one launch of a job: shared by its ranks, workers and restarts
    series: str = ""  # shared by recordings that continue each other: a Trainer's stages, restarts
    job: str = ""  # what the environment says that the ranks of this job share, on every host
    stepped: bool = False  # a step has ended in this process
    complete: bool = False  # the recorder closed in order; a worker is whole after every batch
    writes: int = 0  # once complete, the number of lines in the log of writes
    error: str | None = None  # the exception that ended the program
    # The most that its files allow, and so any page or export of it: no more than its sources do.
    mode: int = 0o666
    masked: bool = False  # credentials were masked when it was written; if not, the reader does it

    # What this source measures. Analyses ask these, never which recorder it is.
    whole_run: bool = True  # False for an excerpt, such as a trace: no start-up, sums of all of it
    exact_lines: bool = True  # False where a frame has only its function's first line
    lines: Literal["sampled", "traced", "none"] = "none"  # how `samples` was made
    ledger: Literal["whole", "windows", "none"] = "none"  # what `allocs` covers
    memory_threads: Literal["all", "loop"] = "loop"  # whose allocations `allocs` has
    shapes: bool = False
    op_overhead_ns: tuple[int, int] = (1500, 5000)  # added to each operator: usually, and at most

    schedule: str = "all"  # "default", "all", "custom", or "wait=…,warmup=…" as on the command line

    start_ns: int = 0  # the program's start, on the tables' clock
    end_ns: int | None = None
    epoch_offset_ns: int = 0  # add to a time in the tables to get Unix time

    host: str = ""
    pid: int = 0
    argv: list[str] = []
    cwd: str = ""
    versions: dict[str, str] = {}  # torchblame, torch, python
    cpu: str = ""
    torch_threads: int | None = None
    # torch's global settings that change a step's time: threads, precision, anomaly mode.
    torch_settings: dict[str, str | int | bool | None] = {}
    devices: dict[str, str] = {}  # "cuda:0" to the product's name
    device_bytes: dict[str, int] = {}  # each GPU's memory
    capabilities: dict[str, int] = {}  # each NVIDIA GPU's major compute capability
    # One entry for each optimizer: class, foreach, fused, supports_fused, device, tensors.
    optimizers: list[dict[str, str | int | bool | None]] = []
    # One entry for each DataLoader: dataset, num_workers, batch_size, persistent_workers,
    # pin_memory.
    loaders: list[dict[str, str | int | bool | None]] = []
    cpu_count: int | None = None  # the cores that it may use, by its affinity and its cgroup
    bound_to: list[int] = []  # its affinity, unless that is every core of the machine
    local_ranks: int | None = None  # on this host, where the launcher says
