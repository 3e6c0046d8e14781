"""What the memory analysis finds, for one rank and for all."""

from dataclasses import dataclass, field
from enum import StrEnum

import polars as pl

PARTS = ("parameters", "gradients", "optimizer_state", "cublas_workspace", "activations", "other")
_PLACE = {"file": pl.String(), "line": pl.Int32(), "function": pl.String()}
# What a line makes each step, and the most of it that one collection freed.
CYCLES = pl.Schema(
    {**_PLACE, "stack": pl.Int64(), "step_bytes": pl.Int64(), "waiting_bytes": pl.Int64()}
)
# `kind` is "numpy" or "python" at the line that allocates, "container" or "graph" at the line that
# keeps, or with no line "fragments" or "unknown". `kept_in` is the variable.
HOST_LEAKS = pl.Schema(
    {
        "kind": pl.String(),
        **_PLACE,
        "kept_in": pl.String(),
        "kept_file": pl.String(),
        "kept_line": pl.Int32(),
        "growth_bytes": pl.Int64(),
    }
)


@dataclass(frozen=True)
class Moment:
    """An allocation worth pointing at. `step` is None outside steps, and `file` without a stack."""

    rank: int
    stage: str | None
    step: int | None
    file: str | None
    line: int | None
    function: str | None


@dataclass(frozen=True)
class Snapshot:
    """What was live on a device at one instant."""

    bytes: int
    parts: dict[str, int | None]  # by `PARTS`; what can't be told apart is None, and in "other"
    holders: pl.DataFrame  # file, line, function, part, bytes, blocks; largest first
    estimated_bytes: int = 0  # the part that piled up between windows, out of the ledger's sight


@dataclass(frozen=True)
class OutOfMemory:
    """The last failed allocation of a rank on a device."""

    device: str
    at: Moment
    requested_bytes: int | None
    message: str
    count: int  # the program may have caught earlier ones
    live: Snapshot | None  # None where the ledger was not watching


class SavingKind(StrEnum):
    IDLE_GRAPHS = "idle graphs"
    OLD_OUTPUTS = "old outputs"
    OLD_GRADIENTS = "old gradients"
    LOGITS = "logits"
    ATTENTION = "attention"
    FRAGMENTS = "fragments"


@dataclass(frozen=True)
class Saving:
    kind: SavingKind
    bytes: int  # by which the peak would fall, were they not there at all
    held_bytes: int
    peak_bytes: int
    file: str | None
    line: int | None


@dataclass(frozen=True)
class WorkerCopy:
    bytes: int  # of the worker that copied most
    workers: int
    file: str | None
    line: int | None
    function: str | None


@dataclass(frozen=True)
class HostMemory:
    """One rank's process, tensors or not. Memory-mapped files are left out."""

    rank: int
    curve: pl.DataFrame  # time_ms since the program's start, own_bytes, workers_bytes (private)
    limit_bytes: int
    limit_of: str  # "machine", "cgroup" or "setting"
    available_bytes: int  # at the last reading
    growth_bytes: int | None  # a step; 0 unless it lasts to the end
    runs_out_ms: float | None  # after the last reading, at that pace
    killed: bool  # it vanished when next to nothing was left
    leaks: pl.DataFrame  # `HOST_LEAKS`
    worker_copy: WorkerCopy | None

    @property
    def totals(self) -> pl.Series:
        return self.curve["own_bytes"] + self.curve["workers_bytes"]


@dataclass(frozen=True)
class DeviceMemory:
    device: str
    rank: int
    # False where memory older than the window may be missing from the figures.
    whole: bool
    # False where nothing followed memory between windows, so that a higher peak may be missed.
    covers_run: bool
    # The highest point of the whole run, which may be in start-up or an unrecorded step.
    peak_bytes: int | None
    peak_at: Moment | None
    peak: Snapshot | None  # None where only the allocator's total was followed
    # The highest point of the recorded steps; None where only `run_curve` is known.
    recorded_peak: Snapshot | None
    recorded_peak_at: Moment | None
    reserved_bytes: int | None  # the most that a GPU's caching allocator held
    resident_bytes: int | None  # on the CPU, the process's largest size at the end of a step
    step_curve: pl.DataFrame  # over the recorded peak's step: time_ms from its start, bytes
    step_phases: pl.DataFrame  # of that step: name, start_ms, end_ms
    run_curve: pl.DataFrame  # step, live_bytes, peak_bytes, reserved_bytes, resident_bytes
    # rank, device, file, line, function, growth_bytes (a step), and `confirmed`: false where it
    # grew in the recorded steps but nothing could follow it beyond them. Then the variable and
    # the line that keep it, where known: kept_in, kept_file, kept_line.
    leaks: pl.DataFrame
    cycles: pl.DataFrame  # `CYCLES`, less the stack
    savings: list[Saving]
    out_of_memory: OutOfMemory | None

    @property
    def peaks_in_recorded_steps(self) -> bool:
        return self.recorded_peak is not None and self.peak_at == self.recorded_peak_at

    @property
    def fullest_seen(self) -> Snapshot | None:
        """What the lines' and modules' `peak_bytes` are of."""
        return self.peak or self.recorded_peak

    @property
    def peak_is_floor(self) -> bool:
        """Memory older than the window may be missing from it."""
        return not self.whole and (self.peak is not None or self.device == "cpu")


@dataclass(frozen=True)
class Memory:
    """`devices` has, under each device's name, the rank with the highest peak there.

    Its reserved and resident sizes are the highest of any rank.
    """

    devices: dict[str, DeviceMemory]
    ranks: list[DeviceMemory]
    leaks: pl.DataFrame  # as in `DeviceMemory`, each line once, for the rank where it grows most
    out_of_memory: list[OutOfMemory]
    hosts: list[HostMemory] = field(default_factory=list)  # the one with the least left first
