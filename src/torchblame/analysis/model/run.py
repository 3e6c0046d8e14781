"""The result of reading a recording or a trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, cast

import polars as pl

from torchblame.analysis.model.analysis import Results
from torchblame.analysis.model.packed import RankCosts
from torchblame.analysis.model.stages import Linked, Outline
from torchblame.store.meta import ProcessMeta

if TYPE_CHECKING:
    from torchblame.analysis.budget.results import Budget
    from torchblame.analysis.device import Device
    from torchblame.analysis.memory import Memory
    from torchblame.analysis.plan.results import Plan
    from torchblame.analysis.ranks import Ranks
    from torchblame.analysis.replay.model import Replay
    from torchblame.analysis.replay.what_if import Factors, WhatIf
    from torchblame.analysis.roofline.results import Roofline
    from torchblame.analysis.stalls.results import Stall

T = TypeVar("T")

FINDINGS = pl.Schema(
    {
        "id": pl.String,
        "file": pl.String,
        "line": pl.Int64,
        "module": pl.String,
        "rank": pl.Int64,
        "saving_ms": pl.Float64,
        "saving_bytes": pl.Int64,
        "run_share": pl.Float64,
        "message": pl.String,  # the next two, joined
        "evidence": pl.String,
        "fix": pl.String,
    }
)


@dataclass(frozen=True)
class Summary:
    """The steps of the reported stage. With several ranks, their mean."""

    seen: int
    recorded: int
    median_ms: float | None  # of the steady steps, recorded or not
    recorded_ms: float
    startup_ms: float | None  # from the program's start to its first step
    warmup: int
    warmup_ms: float
    compile_ms: float | None  # over the whole run
    overhead: float | None  # how much longer recorded steps took than those beside them, 0.1 = 10%
    backward_linked: float | None  # the share of backward's time that reached a forward operator
    host_median_ms: float | None = None  # as `median_ms`, which on a device is the device's pace
    mean_ms: float | None = None  # of the steady steps
    found_by: str | None = None  # what ended most steps

    @property
    def divisor(self) -> int:
        """What to divide a sum by for a figure per step."""
        return max(self.recorded, 1)


@dataclass(repr=False)
class Run:
    """Polars frames whose columns are the keys of `report --json`, sorted by cost.

    Times and counts are sums over the recorded steps. With several ranks they are the mean over
    ranks, and peaks are the maximum. What was not measured is null.
    """

    recorder: str
    complete: bool
    stage: str
    stages: list[str]
    summary: Summary

    lines: pl.DataFrame
    modules: pl.DataFrame
    ops: pl.DataFrame
    phases: pl.DataFrame
    regions: pl.DataFrame
    kernels: pl.DataFrame | None
    ranks: pl.DataFrame
    findings: pl.DataFrame
    warnings: pl.DataFrame
    stalls: pl.DataFrame  # each rank and worker of a job that has stopped making steps; else empty

    # Every step of the stage: rank, step, start_ms (since the program's start), total_ms, warmup,
    # observed, recorded, weight, and the host_ms and behind_ms of `device.pace.step_times`.
    steps: pl.DataFrame

    # The call tree. Row i is stack i, and a parent comes before its children:
    #   parent (-1 at a root), frame_file, frame_line, frame_function, frame_kind, user,
    #   blamed, file, line, function, caller      as in `Linked.stacks`
    #   root, path                                the innermost module; null outside modules
    stacks: pl.DataFrame

    # Every cost once, from which the frames above are summed. Backward is under its forward's
    # stack. The keys: process, thread, loop (whether that thread runs the loop), stack,
    # phase, region, op and shapes (of the innermost operator; null for Python), and the stack's
    # file, line, function, root, path. Rows with no line have a `function` in brackets.
    # The figures, already divided by the number of ranks so that a plain sum is the mean:
    #   op_ms, backward_ms, recompute_ms, python_ms, total_ms, device_ms, device_backward_ms, ops,
    #   alloc_bytes, growth_bytes, flops, bytes, and the operator's calls, self_ms and op_total_ms;
    #   timed_flops and timed_bytes took timed_ms, on the device if there is one.
    costs: pl.DataFrame
    rank_costs: RankCosts  # what it is summed from. Their `peak_bytes` is not divided.

    # For telling a change from noise: the mean over ranks in each recorded step, unweighted.
    # step, process, thread, file, line, function, calls, total_ms, backward_ms, device_ms
    step_lines: pl.DataFrame
    step_phases: pl.DataFrame  # step, name, total_ms
    outside_steps_ms: float  # what a trace's sums cover beside its steps

    compiles: pl.DataFrame  # rank, file, line, function, reason, total_ms; over the whole run
    # rank, step, cause, ms, for every step; `time/pauses.py` has the causes.
    pauses: pl.DataFrame
    sources: dict[str, str]  # each file's text
    metas: list[ProcessMeta]  # the main processes by rank, then the workers

    # What each `Analysis` merged to. Those that many views need are named here too;
    # None where there was nothing to analyse.
    results: Results
    device: Device | None
    memory: Memory | None
    rank_comparison: Ranks
    replay: Replay
    # The step, if each target took that many times as long: `run.what_if({"train.py:12": 0.5})`.
    what_if: Callable[[Factors], WhatIf]

    # Opens the processes again, one at a time: each main process, then its workers.
    outlines: Callable[[], Iterator[Outline]]

    budget: Budget | None = None
    roofline: Roofline | None = None
    stall: Stall | None = None  # what `stalls` is made from
    # What all the findings' fixes save in a step together, which is not their sum.
    saving_together_ms: float | None = None
    asked: WhatIf | None = None  # the answer to `report --what-if`, for the views to show
    verdict: str = ""  # one sentence
    as_html: Callable[[Run], str] | None = None  # for a notebook; `load` sets it
    planner: Callable[..., Plan] | None = None  # `merge` sets it

    _computed: dict[object, object] = field(default_factory=dict, init=False)

    def once(self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """`compute(self, *arguments)`, remembered: fitting a screen draws each part in turn."""
        key = compute, *arguments
        if key not in self._computed:
            self._computed[key] = compute(self, *arguments)
        return cast(T, self._computed[key])

    def plan(
        self,
        *others: Run,
        batch: int | None = None,
        checkpoint: str | Sequence[str] = (),
        memory: int | str | None = None,
        recorded_batch: int | Sequence[int] = (),
    ) -> Plan:
        """As `torchblame plan`. `others` are of the same program at other batch sizes."""
        assert self.planner
        return self.planner([self, *others], batch, checkpoint, memory, recorded_batch)

    def processes(self) -> Iterator[Linked]:
        """Links the processes again, a window at a time."""
        for process in self.outlines():
            yield from process.linker.windows()

    @property
    def collectives(self) -> pl.DataFrame:
        """Their sizes and bus bandwidth, by group and name."""
        return self.rank_comparison.traffic

    @property
    def whole_run(self) -> bool:
        """False for an excerpt of a program, such as a trace."""
        return self.metas[0].whole_run

    @property
    def exact_lines(self) -> bool:
        """False where a "line" stands for its whole function."""
        return self.metas[0].exact_lines

    def __repr__(self) -> str:
        return f"<torchblame.Run: {self.summary.recorded} recorded {self.stage} steps>"

    def _repr_html_(self) -> str | None:
        return self.as_html(self) if self.as_html else None
