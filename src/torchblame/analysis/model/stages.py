"""What the analyses hand to each other.

    Source ──open──▶ Outline ──link──▶ Linked, a window at a time ──reduce──▶ Reduced ──merge──▶ Run

A window is a stretch of a process's time with a bounded number of events: usually many steps. A
`Linked` never leaves its process; `Reduced` is small and pickles. In all of them, a missing id is
`NONE` and times are integer nanoseconds. `Run` is in `model.run`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar, cast

import polars as pl

from torchblame.analysis.model.packed import Packed
from torchblame.analysis.model.stacks import gather
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torchblame.store.tables import Process

T = TypeVar("T")

STAGES = ("train", "validate", "test", "predict", "decode", "prefill", "rollout")


class Phase(IntEnum):
    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    OTHER = 4


PHASES = tuple(phase.name.lower() for phase in Phase)


class Kind(IntEnum):
    """How a cost relates to the stack that it is blamed on."""

    FORWARD = 0  # the stack ran it, in whichever phase: `op_ms`
    BACKWARD = 1  # the backward of what the stack built: `backward_ms`
    RECOMPUTE = 2  # the stack ran again under a checkpoint: inside `backward_ms`
    PYTHON = 3  # time outside operators: `python_ms`
    COMPILE = 4  # torch.compile at work; no line is blamed
    OWN = 5  # torchblame at work; no line is blamed
    UNATTRIBUTED = 6  # only in costs: device work with neither an operator nor a stack


class Notice(NamedTuple):
    """A warning with a stable id."""

    id: str
    message: str


@dataclass(frozen=True)
class Options:
    include: tuple[str, ...] = ()  # installed packages that count as the user's code
    stage: str | None = None  # None: `train`, or else the first stage that has steps
    step: int | None = None  # of that stage's observed steps, count this one alone


class Linker(Protocol):
    """Links one process's events. Keep no `Linked` longer than it is needed."""

    def windows(self) -> Iterator[Linked]:
        """All of them, in time order. Together they cover all time."""

    def around(self, start_ns: int, end_ns: int) -> Linked:
        """The window that holds these times, or several as one."""

    def between(self, start_ns: int, end_ns: int) -> Linked:
        """Just these times, as a window."""

    @property
    def blame_moved(self) -> bool:
        """Whether a late window changed which line some stack blames, so that what was summed by
        line must be summed again. That happens at most once."""


@dataclass
class Outline:
    """One process without its events: the steps, the stacks and the other small tables."""

    process: Process  # its `EVENT_TABLES` are empty
    stage: str
    loop_thread: int
    threads: dict[int, str]  # the label of every thread seen so far
    names: pl.Series  # the text of each name id

    # As `stacks`. Row i is stack i. The stored ids hold, and stacks made while linking follow them.
    #   parent                  the enclosing stack; torchblame's own frames are passed over
    #   frame_file, frame_line, frame_function, frame_kind     the innermost frame
    #   user                    whether that frame is the user's code
    #   blamed                  the enclosing stack that ends in the frame to blame
    #   file, line, function    that frame; null if there is none
    #   caller                  the stack that ends in the next frame worth opening above `blamed`
    #   module                  row of `modules`: the innermost module
    stack_table: Callable[[], pl.DataFrame]

    # Row i is module i: root, path, class. Containers that were never called are there too.
    modules: pl.DataFrame

    # The steps of every stage, in time order: stage, step, start_ns, end_ns, found_by, and the
    # booleans warmup, observed, device and `recorded`, which holds only for the reported stage.
    # `weight` is how often the sums count a step, which stands for others like it (`weights`).
    # Start-up is trimmed off the first one. In a worker, each batch is a step, with `key`, `name`.
    steps: pl.DataFrame

    # The disjoint spans of time that the report sums over: start_ns, end_ns, step. These are the
    # recorded steps; in an imported trace, also the time around them, with a step of NONE.
    windows: pl.DataFrame

    # The stacks so far that stand for a fused kernel of several lines: stack, part, share. Sums by
    # line give each `part` its share; elsewhere, such a stack reads as its largest part.
    shares: Callable[[], pl.DataFrame]

    first_op_ns: int
    warnings: list[Notice]
    linker: Linker
    workers: Callable[[], Iterator[Outline]]  # opens a main process's DataLoader workers

    @property
    def stacks(self) -> pl.DataFrame:
        return self.stack_table()

    @property
    def meta(self) -> ProcessMeta:
        return self.process.meta

    @property
    def recorded_steps(self) -> int:
        """What to divide a sum by for a figure per step; at least 1."""
        return max(1, int(self.steps["recorded"].sum()))

    def table(self, name: str) -> pl.DataFrame:
        """A stored table, as it is."""
        if name not in self._tables:
            self._tables[name] = pl.DataFrame(self.process.tables[name])
        return self._tables[name]

    @cached_property
    def _tables(self) -> dict[str, pl.DataFrame]:
        return {}

    def text(self, ids: pl.Series) -> pl.Series:
        """The names with these ids; null for NONE."""
        return gather(self.names.to_frame(ids.name), ids).to_series()

    def with_lines(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add `file`, `line`, `function` and `module` to rows that have a `stack`."""
        found = gather(self.stacks["file", "line", "function", "module"], rows["stack"])
        return rows.with_columns(found.with_columns(pl.col("module").fill_null(NONE)))


class Carried:
    """Small state that an analysis keeps from one window of a process to the next."""

    def __init__(self) -> None:
        self._states: dict[object, object] = {}

    def __getitem__(self, kind: type[T]) -> T:
        """The one instance of this class, made on first use."""
        if kind not in self._states:
            self._states[kind] = kind()
        return cast(T, self._states[kind])


@dataclass
class Linked(Outline):
    """One window of a process, with its nesting, backward links, blame and phases worked out.

    `steps` are still all of the process's, but `windows` has only the time that this one counts,
    and `warnings` only its own. The tables of events, and `spans`, reach a little beyond it.

    `ops` and `locate` share the *blame columns*:

    | column   | meaning |
    |----------|---------|
    | op       | row of `ops`: the innermost operator |
    | stack    | row of `stacks` to blame: for backward, the forward's stack |
    | owner    | the thread that ran `stack`: for backward, the forward's thread |
    | kind     | `Kind` |
    | phase    | `Phase` |
    | region   | name of the innermost region or annotation on the thread |
    | step     | row of `steps`; NONE between steps |
    | recorded | whether the report's sums count it (see `windows`) |
    """

    # This window has the events that begin from the first of these on, and before the second.
    start_ns: int
    end_ns: int
    carried: Carried

    # Row i is operator i, sorted by thread and start, with the blame columns and:
    #   thread, name, shapes, values, dtypes, seq, seq_count, seq_thread      as stored
    #   op_kind     `OpKind`; NONE for a COMPILE or OWN span, which nests like an operator
    #   start_ns, dur_ns, self_ns              clamped, so that children lie inside their parent
    #   blamed_ns   `self_ns` less the Python that it ran, which is in `python`; for a backward
    #               task, plus the engine's moment between it and the next
    #   parent, depth
    #   own_stack   the thread's own stack when it began
    #   outermost   called straight from Python
    #   counted     a call as torch.profiler counts them; false for an only child of the same name
    #   origin      inside backward, the forward operator that made the node; NONE if not here
    #   linked      whether that operator is known, in this window or an earlier one; null
    #               where no node says that there was one
    ops: pl.DataFrame

    # Time outside operators, in `windows` only: thread, start_ns, dur_ns and the blame columns.
    # `op` is set where an operator ran the Python; a `stack` of NONE is unexplained time.
    # `placed` is false for a sample's share of many short operators: it is no real interval.
    python: pl.DataFrame

    # The rest of that time, in gaps too short to be sampled; `time.short_gaps` shares it out.
    #   thread, phase, region, step, dur_ns, and the stacks of the operators `before` and `after`
    short_gaps: pl.DataFrame
    # The samples that fell in them: the gap's columns but `dur_ns`, the blamed stack, owner and
    # kind, a `weight`, and whether it is `counted`, which a waiting thread's is not.
    gap_samples: pl.DataFrame

    # The loop thread's `windows`, partitioned: start_ns, end_ns, phase, step.
    phases: pl.DataFrame

    # Takes a frame with `thread`, `time_ns` and optionally the thread's own `stack` at that moment.
    # Returns it in the same order with the blame columns, of which `stack` replaces the one given.
    # With no stack given, it is that of the operator, else of the Python running then.
    locate: Callable[[pl.DataFrame], pl.DataFrame]

    _computed: dict[object, object] = field(default_factory=dict)

    def once(self, compute: Callable[[Linked], T]) -> T:
        """`compute(self)`, remembered, so that one analysis can build on another's work."""
        if compute not in self._computed:
            self._computed[compute] = compute(self)
        return cast(T, self._computed[compute])

    def owns(self, time_ns: pl.Expr) -> pl.Expr:
        return time_ns.is_between(self.start_ns, self.end_ns, closed="left")

    def with_operators(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Replace `op` with its `name` and `shapes`, which mean the same in every window."""
        ops = gather(self.ops["name", "shapes", "op_kind"], rows["op"])
        named = ops.select(pl.when(pl.col("op_kind") != NONE).then("name"), "shapes")
        return rows.drop("op").with_columns(named)


@dataclass
class Part(Generic[T]):
    """What an `Analysis` finds in one window, or in one process. Its `detail` is small.

    `charges` reach lines, modules, operators, phases and stacks. They have the blame columns (only
    `stack` is required), and any of the columns in `CHARGES`. Every row counts, so filter on
    `recorded` first. A `module` other than NONE overrides the stack's. A column
    that is absent was not measured, and is reported as null. A process's charges have no `op`:
    see `Linked.with_operators`.
    """

    detail: T  # for the analysis's next step
    charges: pl.DataFrame | None = None
    warnings: list[Notice] = field(default_factory=list)
    phases: pl.DataFrame | None = None  # a window's step, phase and total_ns, if not the host's
    # A process's table with a `stack` column, which reaches `Job.stacked` with the run's ids.
    stacked: pl.DataFrame | None = None


# These come weighed. The `timed_` ones are of the calls that give an operator's rate.
WORK_CHARGES = ("flops", "bytes", "timed_flops", "timed_bytes", "timed_ns")
# `growth_bytes` is per step, and `peak_bytes` is a share of the peak, so ranks merge it by their
# maximum. The others are sums over the recorded steps.
CHARGES = ("device_ns", "alloc_bytes", "peak_bytes", "growth_bytes", *WORK_CHARGES)


class OnStacks(NamedTuple):
    """One main process's call tree, and the tables whose `stack` is a row of it."""

    stacks: pl.DataFrame  # the columns of `Run.stacks`
    costs: pl.DataFrame  # `Run.costs`, before ranks and lines are added
    # step, process, thread, stack, label, calls, and total, backward and device _ns
    step_costs: pl.DataFrame
    module_calls: pl.DataFrame  # stack, calls
    stacked: dict[str, pl.DataFrame]  # by the name of each `Analysis`; see `Part`


@dataclass
class Reduced:
    """One main process and its workers, summed. A `step` is a number."""

    meta: ProcessMeta
    worker_metas: list[ProcessMeta]
    stage: str
    stages: list[str]  # all that have steps
    startup_ns: int | None
    steps: pl.DataFrame  # `Outline.steps` of the stage, `with_pace`
    unlisted_steps: int  # those that a trace cut off before any work, or a long run's sample lacks
    on_stacks: Packed[OnStacks]
    modules: pl.DataFrame  # root, path, class
    # step, phase, total_ns, weight; a step of NONE for time between steps
    step_phases: pl.DataFrame
    regions: pl.DataFrame  # name, calls, total_ns
    compiles: pl.DataFrame  # as stored
    backward_ns: int
    linked_backward_ns: int
    sources: dict[str, str]
    details: dict[str, Packed[object]]  # by the name of each `Analysis`; see `Results`
    warnings: list[Notice]

    @property
    def rank(self) -> int:
        return self.meta.rank or 0
