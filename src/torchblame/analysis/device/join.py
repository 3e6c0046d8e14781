"""Kernel to launch to operator to line, for imported traces and live recordings alike."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from torchblame.analysis.device.communication import communicating
from torchblame.analysis.device.coverage import union_of
from torchblame.analysis.device.pace import with_pace
from torchblame.analysis.model.intervals import Flags, Intervals, Ints, at
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import PHASES, Kind, Linked, Phase
from torchblame.store.schema import NONE, KernelKind

PLACE = ("file", "line", "function", "root", "path", "op", "phase")
BLAME = ("op", "stack", "owner", "kind", "phase", "step", "recorded")
IS_COMPUTE = (pl.col("activity") == int(KernelKind.KERNEL)) & ~pl.col("comm")

# Kernels of one stream do overlap a little: in graphs, and under dependent launch.
OVERRUN_NS = 1_000_000
_NO_PLACES = [pl.lit(None, pl.Int64 if key == "line" else pl.String).alias(key) for key in PLACE]
_PHASE_NAMES = pl.Series("phase", PHASES)
_TASK_PREFIX = "autograd::engine::evaluate_function: "


def name_matches(linked: Linked, pattern: str, column: str = "name") -> pl.Expr:
    ids = np.flatnonzero(linked.names.str.contains(pattern).to_numpy())
    return pl.col(column).is_in(ids.tolist())


def device_windows(linked: Linked) -> Intervals:
    """The reported time in which device activity was collected."""
    return union_of(linked.windows.filter(_collected(linked)))


def paced_windows(linked: Linked) -> pl.DataFrame:
    """`linked.windows` with their pace, and whether device activity was `collected` in each."""
    windows = with_pace(
        linked.windows, linked.table("step_device"), linked.table("steps")["end_ns"]
    )
    return windows.with_columns(collected=_collected(linked))


def as_paced(windows: pl.DataFrame) -> Intervals:
    """The time in which the devices worked on these rows of `paced_windows`."""
    return union_of(windows.filter("collected").select(start_ns="begin_ns", end_ns="finish_ns"))


def device_scale(linked: Linked) -> float:
    """Device activity may be collected in only some recorded steps, yet sums are over all."""
    recorded, device = (linked.steps[flag].to_numpy() for flag in ("recorded", "device"))
    collected = int((recorded & device).sum())
    return int(recorded.sum()) / collected if collected else 1.0


def weights_of(linked: Linked, steps: pl.Series) -> pl.Series:
    """How often the sums count what the device did for each of these rows of `linked.steps`."""
    return pl.Series("weight", linked.once(_step_weights)[steps.fill_null(NONE).to_numpy()])


def _step_weights(linked: Linked) -> NDArray[np.float64]:
    """With one more at the end, for NONE."""
    collected = pl.col("weight").filter("recorded", "device")
    weights = linked.steps.select(pl.when("recorded").then(pl.col("weight") / collected.mean()))
    scale = device_scale(linked)
    return np.append((weights.to_series().fill_null(1.0) * scale).to_numpy(), scale)


def join_kernels(linked: Linked) -> pl.DataFrame:
    """Every kernel, copy and fill in order of start, with the blame columns of its launch.

    Also: device, stream, name, start_ns, end_ns, bytes, correlation, `activity` (`KernelKind`),
    `comm`, `overran`, `in_step`, and the launch's `thread`, `launch_ns` and `launched_ns` (its
    start and end; null if the launch is not there). A kernel belongs to the step that launched
    it, since the device can lag by whole steps. A graph's kernels share the call that replayed it.
    """
    windows = linked.once(paced_windows)
    last_ns = windows["finish_ns"].to_numpy().max(initial=linked.meta.end_ns or 0)
    kernels = _mend_overruns(_kernels(linked), int(last_ns))
    kernels = kernels.with_columns(_launches_of(linked, kernels["correlation"]))
    kernels = kernels.with_columns(site=_own_stacks(linked, kernels["correlation"]))
    blame = linked.locate(
        kernels.select(
            stack="site",
            thread=pl.col("thread").fill_null(NONE),
            time_ns=_middle("launch_ns", "launched_ns").fill_null(pl.col("start_ns")),
        )
    )
    unlaunched = {"op": NONE, "stack": NONE, "owner": linked.loop_thread}
    unlaunched |= {"kind": int(Kind.FORWARD), "phase": int(Phase.OTHER)}
    kernels = kernels.with_columns(blame.select(BLAME))
    kernels = kernels.with_columns(
        pl.when(pl.col("thread").is_null()).then(value).otherwise(column).alias(column)
        for column, value in unlaunched.items()
    )

    def belongs_to(rows: pl.DataFrame) -> pl.Expr:
        by_launch = is_counted(
            union_of(rows.filter("collected")), kernels["launch_ns"].fill_null(0)
        )
        by_start = is_counted(as_paced(rows), kernels["start_ns"])
        return pl.when(pl.col("thread").is_null()).then(by_start).otherwise(by_launch)

    return (
        _with_phases_of_sites(linked, kernels)
        .drop("site")
        .with_columns(
            recorded=belongs_to(windows), in_step=belongs_to(windows.filter(pl.col("step") != NONE))
        )
    )


def is_counted(windows: Intervals, times: pl.Series) -> pl.Series:
    return pl.Series(windows.covering(times.to_numpy()) >= 0)


def locate_calls(linked: Linked, calls: pl.DataFrame) -> pl.DataFrame:
    """Add the blame columns to host calls with `thread`, `correlation`, `start_ns`, `end_ns`."""
    stacks = _own_stacks(linked, calls["correlation"])
    blame = linked.locate(calls.select("thread", stacks, time_ns=_middle("start_ns", "end_ns")))
    return calls.with_columns(blame.select(BLAME))


def sum_by_place(
    linked: Linked, rows: pl.DataFrame, keys: list[str], sums: list[str]
) -> pl.DataFrame:
    """Weigh and sum rows with the blame columns by `PLACE`, whose `op` is what Python called."""
    if rows.is_empty():
        figures = pl.col(sums).cast(pl.Float64)
        return rows.select(*keys, figures).with_columns(_NO_PLACES).select(*keys, *PLACE, *sums)
    weighed = pl.col(sums) * weights_of(linked, rows["step"])
    rows = rows.select(*keys, weighed, "stack", "phase", op=outermost_names(linked, rows["op"]))
    rows = linked.with_lines(rows.group_by(*keys, "stack", "op", "phase").sum())
    rows = rows.with_columns(
        *gather(linked.modules["root", "path"], rows["module"]),
        linked.text(rows["op"]).str.strip_prefix(_TASK_PREFIX),
        _PHASE_NAMES[rows["phase"]],
    )
    return rows.group_by(*keys, *PLACE).agg(pl.col(sums).sum())


def enclosing(linked: Linked, ops: pl.Series, marked: Flags) -> Ints:
    """For each operator, the nearest marked one among itself and its ancestors, or NONE."""
    rows, parents = ops.to_numpy().astype(np.int64), linked.ops["parent"].to_numpy()
    climbing = np.flatnonzero(rows != NONE)
    while len(climbing := climbing[~marked[rows[climbing]]]):
        rows[climbing] = parents[rows[climbing]]
        climbing = climbing[rows[climbing] != NONE]
    return rows


def _collected(linked: Linked) -> pl.Expr:
    return pl.col("step").is_in([NONE, *linked.steps["device"].arg_true().to_list()])


def _own_stacks(linked: Linked, correlations: pl.Series) -> pl.Series:
    """Of the calls that were made outside any operator, where the recorder noted them."""
    if not linked.process.tables["launch_sites"].num_rows:
        return pl.Series("stack", np.full(len(correlations), NONE, np.int32))
    sites = linked.table("launch_sites").unique("correlation")
    found = correlations.replace_strict(sites["correlation"], sites["stack"], default=NONE)
    return found.cast(pl.Int32).alias("stack")


def _with_phases_of_sites(linked: Linked, kernels: pl.DataFrame) -> pl.DataFrame:
    """Between operators the phase rests on samples, but a launch's own stack is exact.

    Forward has begun if the launch is in a module, or follows an operator of the step's forward.
    """
    phase = pl.col("phase")
    doubtful = (pl.col("site") != NONE) & (pl.col("op") == NONE)
    doubtful &= phase.is_in([Phase.FORWARD, Phase.OTHER])
    if not kernels.select(doubtful.any()).item():
        return kernels
    forward = linked.ops.filter(phase == Phase.FORWARD).group_by("step").agg(pl.min("start_ns"))
    begun = pl.col("step").replace_strict(forward["step"], forward["start_ns"], default=None)
    in_module = pl.lit(linked.with_lines(kernels.select("stack"))["module"] >= 0)
    return kernels.with_columns(
        phase=pl.when(doubtful & in_module)
        .then(int(Phase.FORWARD))
        .when(doubtful & (pl.col("launch_ns") < begun))
        .then(int(Phase.OTHER))
        .otherwise(phase)
    )


def _middle(start: str, end: str) -> pl.Expr:
    """Clocks of whole microseconds can put either end of a call just outside its operator."""
    return pl.col(start) + (pl.col(end) - pl.col(start)) // 2


def _kernels(linked: Linked) -> pl.DataFrame:
    is_kernel = pl.col("kind") == int(KernelKind.KERNEL)
    return (
        linked.table("kernels")
        .filter(pl.col("dur_ns") >= 0)
        .select(
            "device",
            "stream",
            "name",
            "start_ns",
            "bytes",
            "correlation",
            end_ns=pl.col("start_ns") + pl.col("dur_ns"),
            activity="kind",
            comm=is_kernel & pl.col("name").is_in(communicating(linked.names)),
        )
        .sort("start_ns", maintain_order=True)
    )


def _mend_overruns(kernels: pl.DataFrame, end_ns: int) -> pl.DataFrame:
    """A stream runs one launch at a time, so a kernel that spans the next one is mistimed.

    It is cut back only when it also outlasts everything else; then its end is surely wrong.
    """
    stream, end = ("device", "stream"), pl.col("end_ns")
    following = kernels.select(pl.col("start_ns", "end_ns", "correlation").shift(-1).over(stream))
    overran = end > following["end_ns"] + OVERRUN_NS
    overran &= (pl.col("correlation") != following["correlation"]) | (pl.col("correlation") == NONE)
    kernels = kernels.with_columns(overran=overran.fill_null(False))
    return kernels.with_columns(
        end_ns=pl.when("overran", end > end_ns).then(following["start_ns"]).otherwise(end)
    )


def _launches_of(linked: Linked, correlations: pl.Series) -> pl.DataFrame:
    launches = linked.table("launches")
    ids, wanted = launches["correlation"].to_numpy(), correlations.to_numpy()
    rows = np.full(len(wanted), NONE)
    if len(ids):
        order = np.argsort(ids, kind="stable")
        nearest = order[np.minimum(np.searchsorted(ids[order], wanted), len(ids) - 1)]
        rows = np.where((ids[nearest] == wanted) & (wanted != NONE), nearest, NONE)
    return gather(launches["thread", "start_ns", "dur_ns"], rows).select(
        "thread", launch_ns="start_ns", launched_ns=pl.col("start_ns") + pl.col("dur_ns")
    )


def outermost_names(linked: Linked, ops: pl.Series) -> pl.Series:
    rows = enclosing(linked, ops, linked.once(_gives_its_name))
    return pl.Series(at(linked.ops["name"].to_numpy(), rows))


def _gives_its_name(linked: Linked) -> Flags:
    """A collective is named for itself, also where a hook of autograd's started it."""
    named = pl.col("outermost") | (pl.col("parent") == NONE) | name_matches(linked, "^c10d::")
    return linked.ops.select(named).to_series().to_numpy()
