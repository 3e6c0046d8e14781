"""What the rules work from: the cost of a typical step, less what recording it added."""

from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from torchblame.analysis.device.limits import idle_per_step_ms, is_device_bound
from torchblame.analysis.findings.loops import Loops
from torchblame.analysis.findings.whole_run import steady_time
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.replay.changes import Change

Row = dict[str, Any]
LINE = ["file", "line"]
TIMES = ["op_ms", "backward_ms", "recompute_ms", "python_ms"]
# Of `Facts.costs`: backward that reached no forward line.
ON_THE_BACKWARD_CALL = (
    pl.col("in_torch").str.contains("^autograd/(__init__|graph)").fill_null(False)
)

# Less than this isn't worth a change, and is within what a busy machine does by itself.
LEAST_MS = 1.0
LEAST_SHARE = 0.1

# A fault in the step matters less the less of the run is steps: this much less, at most.
_LEAST_PART_OF_RUN = 0.25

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
    changes: tuple[Change, ...] = ()  # those from which `Facts.saving` gave `saving_ms`


def typical(times: pl.Expr) -> pl.Expr:
    """Below the median, since chance only ever makes a step slower."""
    return times.quantile(1 / 3, "lower")


def typical_of_recorded(times: pl.Expr) -> pl.Expr:
    """`typical`, where each row is a recorded step that counts by its `weight`."""
    weight = pl.col("weight")
    reached = weight.sort_by(times).cum_sum()
    return times.sort().filter(reached > (weight.sum() - weight.mean()) / 3 + 1e-9).first()


class Facts:
    """A `Run`, and what several rules derive from it. Times are milliseconds per step."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.loops = Loops(run.sources)
        self.found: dict[str, list[Finding]] = {}  # by the rules that have run
        self.steady = run.steps.filter(~pl.col("warmup"))
        self.steady_ms, self.steady_steps = steady_time(run)
        recorded = self.steady.filter("recorded")
        self.recorded_steps = recorded.group_by("step").agg(pl.mean("weight")).sort("step")
        self.device_bound = is_device_bound(run)
        # Warm-up steps, and a whole run taken for one step, are full of work that is done once.
        self.has_steps = recorded.height > 0 and (not run.whole_run or run.summary.seen > 1)
        if run.whole_run and run.metas[0].lines == "traced" and not self.device_bound:
            # Lines and phases have the cost of tracing taken out, and steps don't.
            untraced = run.step_phases.group_by("step").agg(pl.sum("total_ms"))
            recorded = self.recorded_steps.join(untraced, on="step")
        usual_ms = recorded.select(typical_of_recorded(pl.col("total_ms"))).item()
        self.recorded_ms: float = usual_ms or self.per_step(run.summary.recorded_ms)
        self.step_ms, self.costs = self._without_recorder()

    def per_step(self, total: float) -> float:
        return total / self.run.summary.divisor

    def share(self, ms: float) -> float:
        """Of a typical step."""
        return min(ms / self.step_ms, 1.0) if self.step_ms > 0 else 0.0

    def share_of_run(self, ms: float) -> float:
        """Of all time after warm-up, were `ms` spent in every step."""
        return min(ms * self.steady_steps / self.steady_ms, 1.0) if self.steady_ms else 0.0

    def matters(self, ms: float, share: float = LEAST_SHARE, least_ms: float = LEAST_MS) -> bool:
        in_the_run = self.share_of_run(ms) >= _LEAST_PART_OF_RUN * share
        return self.has_steps and ms >= least_ms and self.share(ms) >= share and in_the_run

    def saving(self, *changes: Change, in_bursts: bool = False) -> float:
        """What a usual step would gain by these together. Each call replays the steps."""
        run = self.run
        saved_ms = max(run.replay.saving_ms(changes, in_bursts=in_bursts), 0.0)
        if run.replay.is_blind and (idle_ms := idle_per_step_ms(run)) is not None:
            saved_ms = min(saved_ms, idle_ms)  # of its device, only the pace is known
        # The few steps that are replayed may all be longer than most.
        usual_ms = run.summary.mean_ms if in_bursts else run.summary.median_ms
        return min(saved_ms, usual_ms or saved_ms)

    def changes_of(self, *ids: str) -> tuple[Change, ...]:
        """Those rules must come earlier in `RULES`."""
        return tuple(change for id in ids for found in self.found[id] for change in found.changes)

    def lines_named_by(self, *ids: str) -> set[tuple[str | None, int | None]]:
        """Those rules must come earlier in `RULES`."""
        return {(finding.file, finding.line) for id in ids for finding in self.found[id]}

    def by_line(self, costs: pl.DataFrame, *more: pl.Expr) -> pl.DataFrame:
        """Sums, with `stray_ms`: how much of the line's mean is due to a few slow steps."""
        lines = costs.drop_nulls("file").group_by(LINE).agg(pl.sum(*_PER_STEP), *more).sort(LINE)
        lines = lines.join(self._stray, on=LINE, how="left", maintain_order="left")
        return lines.with_columns(pl.col("stray_ms").fill_null(0))

    def phase_steps(self, phase: str) -> pl.DataFrame:
        """`recorded_steps` with the phase's `ms` in each, as recorded."""
        times = self.run.step_phases.filter(name=phase).select("step", ms="total_ms")
        return self.recorded_steps.join(times, on="step", how="left").fill_null(0).sort("step")

    def usual_and_mean(self, phase: str) -> tuple[float, float]:
        """The phase's time in a typical recorded step, and in the mean one."""
        ms, weight = pl.col("ms"), pl.col("weight")
        figures = self.phase_steps(phase).select(
            typical_of_recorded(ms), mean=(ms * weight).sum() / weight.sum()
        )
        usual_ms, mean_ms = figures.fill_nan(0).fill_null(0).row(0)
        return usual_ms, mean_ms

    def module_of(self, file: str | None, line: int | None) -> str | None:
        """The path of the module in which the line spends most."""
        rows = self.costs.filter(pl.col("file").eq_missing(file), pl.col("line").eq_missing(line))
        paths = rows.group_by("path").agg(ms=pl.sum_horizontal(TIMES).sum()).sort("ms", "path")
        return paths["path"][-1] if file is not None and paths.height else None

    @cached_property
    def _stray(self) -> pl.DataFrame:
        lines = self.run.step_lines.filter(process="main").drop_nulls("file")
        times = lines.group_by("step", *LINE).agg(pl.sum("total_ms"))
        every = times.select(LINE).unique().join(self.recorded_steps, how="cross")
        ms, weight = pl.col("total_ms").fill_null(0), pl.col("weight")
        usual = (
            every.join(times, on=["step", *LINE], how="left")
            .group_by(LINE)
            .agg(ms=typical_of_recorded(ms), mean=(ms * weight).sum() / weight.sum())
        )
        totals = self.costs.group_by(LINE).agg(
            total=pl.sum_horizontal("op_ms", "backward_ms", "python_ms").sum()
        )
        stray_ms = (1 - pl.col("ms") / pl.col("mean")).fill_nan(0).clip(0) * pl.col("total")
        return usual.join(totals, on=LINE).select(*LINE, stray_ms=stray_ms)

    @property
    def unrecorded_share(self) -> float:
        """The part of a recorded step that it takes unrecorded too."""
        return self.step_ms / self.recorded_ms if self.recorded_ms else 1.0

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
        usual, most = (ns / 1e6 for ns in run.metas[0].op_overhead_ns)
        plain = self.steady.filter(~pl.col("observed"))
        plain_ms = plain.select(typical(pl.col("total_ms"))).item()
        if plain.height < _FEWEST_PLAIN_STEPS:
            added_ms = 0 if run.device else usual * calls  # a GPU may hide it
            plain_ms = max(self.recorded_ms - added_ms, self.recorded_ms / 2)
        step_ms = min(plain_ms, self.recorded_ms)

        # The excess is charged to calls, then to a trace's Python or to operators, then to all.
        left = self.recorded_ms - step_ms
        on_calls = min(left, most * calls)
        call_ms = pl.col("calls") * (on_calls / calls if calls else 0)
        costs = costs.with_columns(
            pl.max_horizontal(pl.col(time) - call_ms, pl.col(time) / 2) for time in TIMES[:3]
        )
        left -= on_calls
        slows_python = run.metas[0].lines == "traced" and not run.whole_run
        slowed, most = (TIMES[3:], 0.9) if slows_python else (TIMES[:3], 0.25)
        if slowed_ms := sum(float(costs[time].sum()) for time in slowed):
            charged = min(left, most * slowed_ms)
            costs = costs.with_columns(pl.col(slowed) * (1 - charged / slowed_ms))
            left -= charged
        scale = step_ms / (step_ms + left) if step_ms else 1.0
        return step_ms, costs.with_columns(pl.col(TIMES) * scale)


def largest(rows: pl.DataFrame, figure: str | pl.Expr) -> list[Row]:
    return rows.sort(figure, descending=True, maintain_order=True).to_dicts()
