"""The time that recomputing would add to a step."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from torchblame.analysis.device.join import join_kernels
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.stages import Kind, Phase
from torchblame.analysis.plan.checkpoints import ModuleCall
from torchblame.analysis.plan.scaling import Floats
from torchblame.analysis.plan.step import RecordedStep, ops_of
from torchblame.store.schema import NONE


class Timing:
    """Arithmetic takes time in proportion to the batch. Launching it, and the optimizer, do not."""

    def __init__(self, step: RecordedStep) -> None:
        linked, self._on_cpu = step.linked, step.device == "cpu"
        self._is_warmup = linked.steps["warmup"][step.row]
        tops = {row: ops_of(linked, row).filter(parent=NONE) for row in step.alike}
        own = tops[step.row]
        self._start_ns = ints(own, "start_ns")
        self._is_forward = ints(own, "kind") == Kind.FORWARD
        self._is_optimizer = ints(own, "phase") == Phase.OPTIMIZER
        # The median over the steps that ran the same operators evens out a busy machine.
        same = {row: ops for row, ops in tops.items() if ops["name"].equals(own["name"])}
        self._host_ms: Floats = np.median([_host_ms(ops) for ops in same.values()], axis=0)
        self._work_ms: Floats | None = self._host_ms
        if not self._on_cpu:
            kernels = join_kernels(linked).filter(~pl.col("comm")).drop_nulls("launch_ns")
            timed = [
                _device_ms(ops, kernels.filter(step=row))
                for row, ops in same.items()
                if linked.steps["device"][row]
            ]
            self._work_ms = np.median(timed, axis=0) if timed else None

    def cost_ms(self, call: ModuleCall) -> float:
        """For ranking: the work at the recorded batch, or else the host's time."""
        return self._sum(self._host_ms if self._work_ms is None else self._work_ms, [call])

    def added(self, calls: list[ModuleCall], factor: float) -> tuple[float, float] | None:
        """In milliseconds, and as a share of the step. None without a steady step's times."""
        if self._work_ms is None or self._is_warmup:
            return None
        work = float((self._work_ms * np.where(self._is_optimizer, 1, factor)).sum())
        before, after = work, work + factor * self._sum(self._work_ms, calls)
        if not self._on_cpu:  # the slower of the host and the device sets the pace
            host = float(self._host_ms.sum())
            before, after = max(before, host), max(after, host + self._sum(self._host_ms, calls))
        return after - before, (after - before) / before if before else 0.0

    def _sum(self, times: Floats, calls: Iterable[ModuleCall]) -> float:
        spans = (slice(*np.searchsorted(self._start_ns, [c.start_ns, c.stop_ns])) for c in calls)
        return float(sum(times[span] @ self._is_forward[span] for span in spans))


def _host_ms(ops: pl.DataFrame) -> Floats:
    """Each operator's, with the Python that led to it."""
    start = ints(ops, "start_ns")
    end = np.maximum.accumulate(start + ints(ops, "dur_ns"))
    return np.diff(end, prepend=start[:1]) / 1e6


def _device_ms(ops: pl.DataFrame, kernels: pl.DataFrame) -> Floats:
    op = np.searchsorted(ints(ops, "start_ns"), ints(kernels, "launch_ns"), "right") - 1
    took = ints(kernels, "end_ns") - ints(kernels, "start_ns")
    return np.bincount(op.clip(0), took, minlength=ops.height) / 1e6
