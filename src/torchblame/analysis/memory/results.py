"""What the memory analysis finds, for one rank and for all."""

from dataclasses import dataclass

import polars as pl

PARTS = ("parameters", "gradients", "optimizer_state", "cublas_workspace", "activations", "other")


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


@dataclass(frozen=True)
class OutOfMemory:
    """The last failed allocation of a rank on a device."""

    device: str
    at: Moment
    requested_bytes: int | None
    message: str
    count: int  # the program may have caught earlier ones
    live: Snapshot | None  # None where the ledger was not watching


@dataclass(frozen=True)
class DeviceMemory:
    device: str
    rank: int
    # False where memory older than the window may be missing from the figures.
    whole: bool
    # The highest point of the recorded steps; None where only `run_curve` is known.
    peak: Snapshot | None
    peak_at: Moment | None
    # The highest point of the whole run, which may be in start-up or an unrecorded step.
    run_peak_bytes: int | None
    run_peak_at: Moment | None
    reserved_bytes: int | None  # the most that a GPU's caching allocator held
    resident_bytes: int | None  # on the CPU, the process's largest size at the end of a step
    step_curve: pl.DataFrame  # over the step of the peak: time_ms from its start, bytes
    step_phases: pl.DataFrame  # of that step: name, start_ms, end_ms
    run_curve: pl.DataFrame  # step, live_bytes, peak_bytes, reserved_bytes, resident_bytes
    # rank, device, file, line, function, growth_bytes (a step), and `confirmed`: false where it
    # grew in the recorded steps but nothing could follow it beyond them.
    leaks: pl.DataFrame
    out_of_memory: OutOfMemory | None

    @property
    def peak_bytes(self) -> int | None:
        return self.peak.bytes if self.peak else None


@dataclass(frozen=True)
class Memory:
    """`devices` has, under each device's name, the rank with the highest peak there.

    Its run peak, reserved and resident sizes are the highest of any rank.
    """

    devices: dict[str, DeviceMemory]
    ranks: list[DeviceMemory]
    leaks: pl.DataFrame  # as in `DeviceMemory`, each line once, for the rank where it grows most
    out_of_memory: list[OutOfMemory]
