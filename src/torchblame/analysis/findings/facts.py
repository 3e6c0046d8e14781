"""What the rules work from: the cost of a typical step, less what recording it added."""

from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from torchblame.analysis.findings.loops import Loops
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stacks import gather

Row = dict[str, Any]
LINE = ["file", "line"]
TIMES = ["op_ms", "backward_ms", "recompute_ms", "python_ms"]

# Less than this isn't worth a change, and is within what a busy machine does by itself.
LEAST_MS = 1.0
LEAST_SHARE = 0.1

# What a recorder adds to each operator: usually, and at most.
_NATIVE_CALL_MS = 0.0003, 0.001
_KINETO_CALL_MS = 0.0015, 0.005
_FEWEST_PLAIN_STEPS = 3
_PER_STEP = [*TIMES, "device_ms", "device_backward_ms", "ops", "calls"]


class Finding(NamedTuple):
    """Savings are per step. Code in `evidence` and `fix` is in backticks."""

    evidence: str
    fix: str
    file: str | None = None
    line: int | None = None
    module: str | None = None
    rank: int | None = None
    saving_ms: float | None = None
    saving_bytes: int | None = None


def typical(times: pl.Expr) -> pl.Expr:
    """Below the median, since chance only ever makes a step slower."""
    return times.quantile(1 / 3, "lower")


class Facts:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.loops = Loops(run.sources)
        self.found: dict[str, list[Finding]] = {}
        self.steady = run.steps.filter(~pl.col("warmup"))
        self.device_bound = bool(run.device and run.device.bound == "device")
        # Warm-up steps, and a whole run taken for one step, are full of work that is done once.
        self.has_steps = bool(self.steady["recorded"].any()) and (
            not run.whole_run or run.summary.seen > 1
        )
        self.recorded_ms = self._typical_step("recorded") or self.per_step(run.summary.recorded_ms)
        if not run.whole_run and run.device:
            # The GPU's figures are means over the whole trace, and its steps may be ragged.
            self.recorded_ms = self.per_step(run.device.wall_ms)
        self.step_ms, self.costs = self._without_recorder()

    def per_step(self, total: float) -> float:
        return total / self.run.summary.divisor

    def share(self, ms: float) -> float:
        return min(ms / self.step_ms, 1.0) if self.step_ms > 0 else 0.0

    def matters(self, ms: float, share: float = LEAST_SHARE, least_ms: float = LEAST_MS) -> bool:
        return self.has_steps and ms >= least_ms and self.share(ms) >= share

    def host_saving(self, ms: float) -> float:
        """A faster host gains no more than the time for which the GPU waits for it."""
        return min(ms, self.per_step(self.run.device.starved_ms)) if self.device_bound else ms

    def by_line(self, costs: pl.DataFrame, *more: pl.Expr) -> pl.DataFrame:
        """Sums, with `stray_ms`: how much of the line's mean is due to a few slow steps."""
        lines = costs.drop_nulls("file").group_by(LINE).agg(pl.sum(*_PER_STEP), *more).sort(LINE)
        lines = lines.join(self._stray, on=LINE, how="left", maintain_order="left")
        return lines.with_columns(pl.col("stray_ms").fill_null(0))

    def phase_steps(self, phase: str) -> pl.Series:
        """The phase's time in each recorded step, as recorded."""
        times = self.run.step_phases.filter(name=phase)
        rows = self._recorded_steps.join(times, on="step", how="left", maintain_order="left")
        return rows["total_ms"].fill_null(0)

    def module_of(self, file: str | None, line: int | None) -> str | None:
        """The path of the module in which the line spends most."""
        rows = self.costs.filter(pl.col("file").eq_missing(file), pl.col("line").eq_missing(line))
        paths = rows.group_by("path").agg(ms=pl.sum_horizontal(TIMES).sum()).sort("ms", "path")
        return paths["path"][-1] if file is not None and paths.height else None

    def source(self, file: str | None, line: int | None) -> str:
        lines = self.run.sources.get(file or "", "").split("\n")
        return lines[line - 1].strip() if line and 0 < line <= len(lines) else ""

    @cached_property
    def _recorded_steps(self) -> pl.DataFrame:
        return self.steady.filter("recorded").select(pl.col("step").unique().sort())

    @cached_property
    def _stray(self) -> pl.DataFrame:
        lines = self.run.step_lines.filter(process="main").drop_nulls("file")
        times = lines.group_by("step", *LINE).agg(pl.sum("total_ms"))
        every = times.select(LINE).unique().join(self._recorded_steps, how="cross")
        ms = pl.col("total_ms").fill_null(0)
        usual = every.join(times, on=["step", *LINE], how="left").group_by(LINE).agg(ms=typical(ms))
        means = times.group_by(LINE).agg(mean=pl.sum("total_ms") / self.run.summary.divisor)
        totals = self.costs.group_by(LINE).agg(
            total=pl.sum_horizontal("op_ms", "backward_ms", "python_ms").sum()
        )
        stray_ms = (1 - pl.col("ms") / pl.col("mean")).fill_nan(0).clip(0) * pl.col("total")
        return means.join(usual, on=LINE).join(totals, on=LINE).select(*LINE, stray_ms=stray_ms)

    @property
    def share_kept(self) -> float:
        """The part of a recorded step that is the program's own."""
        return self.step_ms / self.recorded_ms if self.recorded_ms else 1.0

    def _typical_step(self, chosen: str | pl.Expr, fewest: int = 1) -> float | None:
        steps = self.steady.filter(chosen)
        return steps.select(typical(pl.col("total_ms"))).item() if steps.height >= fewest else None

    def _without_recorder(self) -> tuple[float, pl.DataFrame]:
        """The step, and the loop thread's `Run.costs` per step with `in_torch`.

        That is the innermost frame's file within torch, and null outside torch.
        """
        run = self.run
        costs = run.costs.filter("loop", process="main")
        files = gather(run.stacks.select("frame_file", "user"), costs["stack"])
        in_torch = pl.col("frame_file").str.replace_all("\\", "/", literal=True)
        in_torch = pl.when(~pl.col("user")).then(in_torch.str.extract(r"(?:.*/|^)torch/(.*)"))
        costs = costs.with_columns(
            pl.col(_PER_STEP).fill_null(0) / run.summary.divisor,
            files.select(in_torch=in_torch).to_series(),
        )
        calls = float(costs["calls"].sum())
        usual, most = _NATIVE_CALL_MS if run.recorder == "native" else _KINETO_CALL_MS
        plain_ms = self._typical_step(~pl.col("observed"), _FEWEST_PLAIN_STEPS)
        if plain_ms is None:
            added_ms = 0 if run.device else usual * calls  # a GPU may hide it
            plain_ms = max(self.recorded_ms - added_ms, self.recorded_ms / 2)
        step_ms = min(plain_ms, self.recorded_ms)

        # The excess is charged to calls, then to traced Python or to operators, then to everything.
        left = self.recorded_ms - step_ms
        on_calls = min(left, most * calls)
        call_ms = pl.col("calls") * (on_calls / calls if calls else 0)
        costs = costs.with_columns(
            pl.max_horizontal(pl.col(time) - call_ms, pl.col(time) / 2) for time in TIMES[:3]
        )
        left -= on_calls
        slowed, most = (TIMES[3:], 0.9) if run.metas[0].lines == "traced" else (TIMES[:3], 0.25)
        if slowed_ms := sum(float(costs[time].sum()) for time in slowed):
            charged = min(left, most * slowed_ms)
            costs = costs.with_columns(pl.col(slowed) * (1 - charged / slowed_ms))
            left -= charged
        scale = step_ms / (step_ms + left) if step_ms else 1.0
        return step_ms, costs.with_columns(pl.col(TIMES) * scale)


def largest(rows: pl.DataFrame, figure: str | pl.Expr) -> list[Row]:
    return rows.sort(figure, descending=True, maintain_order=True).to_dicts()
