"""Kernel to launch to operator to line, for imported traces and live recordings alike."""

import numpy as np
import polars as pl

from torchblame.analysis.device.coverage import union_of
from torchblame.analysis.model.intervals import Intervals
from torchblame.analysis.model.stages import PHASES, Kind, Linked, Phase
from torchblame.store.schema import NONE, KernelKind

PLACE = ("file", "line", "function", "root", "path", "op", "phase")
BLAME = ("op", "stack", "owner", "kind", "phase", "step", "recorded")

# Kernels of one stream do overlap a little: in graphs, and under dependent launch.
OVERRUN_NS = 1_000_000
_TASK_PREFIX = "autograd::engine::evaluate_function: "


def name_matches(linked: Linked, pattern: str, column: str = "name") -> pl.Expr:
    ids = linked.names.str.contains(pattern).fill_null(False).arg_true()
    return pl.col(column).is_in(ids.to_list())


def device_windows(linked: Linked) -> Intervals:
    """The reported time in which device activity was collected."""
    collected = linked.steps["device"].arg_true().to_list()
    windows = linked.windows.filter(pl.col("step").is_in([NONE, *collected]))
    return union_of(windows)


def join_kernels(linked: Linked) -> pl.DataFrame:
    """Every kernel, copy and fill in order of start, with the blame columns of its launch.

    Also: device, stream, name, start_ns, end_ns, bytes, correlation, `activity` (`KernelKind`),
    `comm`, `overran`, and the launch's `thread`, `launch_ns` and `launched_ns` (its start and end;
    null if the launch is not there). A kernel belongs to the step that launched it, since the
    device can lag by whole steps. All kernels of a graph share the call that replayed it.
    """
    windows = device_windows(linked)
    kernels = _mend_overruns(
        _kernels(linked), int(windows.end.max(initial=linked.meta.end_ns or 0))
    )
    kernels = kernels.with_columns(_launches_of(linked, kernels["correlation"]))
    blame = linked.locate(
        kernels.select(
            thread=pl.col("thread").fill_null(NONE),
            time_ns=_middle("launch_ns", "launched_ns").fill_null(pl.col("start_ns")),
        )
    )
    unlaunched = {"op": NONE, "stack": NONE, "owner": linked.loop_thread}
    unlaunched |= {"kind": int(Kind.FORWARD), "phase": int(Phase.OTHER)}
    kernels = kernels.with_columns(blame.select(BLAME))
    return kernels.with_columns(
        pl.when(pl.col("thread").is_null()).then(value).otherwise(column).alias(column)
        for column, value in unlaunched.items()
    ).with_columns(recorded=is_counted(windows, kernels["launch_ns"], kernels["start_ns"]))


def is_counted(windows: Intervals, *times: pl.Series) -> pl.Series:
    """By the first of these times that is known."""
    return pl.Series(windows.covering(pl.select(pl.coalesce(times)).to_series().to_numpy()) >= 0)


def locate_calls(linked: Linked, calls: pl.DataFrame) -> pl.DataFrame:
    """Add the blame columns to host calls with `thread`, `start_ns` and `end_ns`."""
    blame = linked.locate(calls.select("thread", time_ns=_middle("start_ns", "end_ns")))
    return calls.with_columns(blame.select(BLAME))


def sum_by_place(
    linked: Linked, rows: pl.DataFrame, keys: list[str], sums: list[str]
) -> pl.DataFrame:
    """Sum rows that have the blame columns by `PLACE`, whose `op` is the one Python called."""
    rows = rows.select(*keys, *sums, "stack", "phase", op=_outermost_names(linked, rows["op"]))
    rows = linked.with_lines(rows.group_by(*keys, "stack", "op", "phase").sum())
    module = pl.select(pl.when(rows["module"] >= 0).then(rows["module"])).to_series()
    rows = rows.with_columns(
        linked.modules.select(pl.col("root", "path").gather(module, null_on_oob=True))
    ).with_columns(
        linked.text(rows["op"]).str.strip_prefix(_TASK_PREFIX),
        pl.Series("phase", PHASES).gather(rows["phase"]),
    )
    return rows.group_by(*keys, *PLACE).agg(pl.col(sums).sum())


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
            comm=is_kernel & name_matches(linked, "(?i)[nr]ccl"),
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
    rows = pl.repeat(None, len(wanted), dtype=pl.Int64, eager=True)
    if len(ids):
        order = np.argsort(ids, kind="stable")
        nearest = order[np.minimum(np.searchsorted(ids[order], wanted), len(ids) - 1)]
        missing = (ids[nearest] != wanted) | (wanted == NONE)
        rows = pl.Series(nearest).set(pl.Series(missing), None)
    found = launches.select(pl.col("thread", "start_ns", "dur_ns").gather(rows))
    return found.select(
        "thread", launch_ns="start_ns", launched_ns=pl.col("start_ns") + pl.col("dur_ns")
    )


def _outermost_names(linked: Linked, ops: pl.Series) -> pl.Series:
    rows = ops.to_numpy().astype(np.int64)
    parents, outermost = linked.ops["parent"].to_numpy(), linked.ops["outermost"].to_numpy()
    climbing = np.flatnonzero(rows != NONE)
    while len(climbing := climbing[~outermost[rows[climbing]] & (parents[rows[climbing]] != NONE)]):
        rows[climbing] = parents[rows[climbing]]
    names = np.full(len(rows), NONE, np.int32)
    names[rows != NONE] = linked.ops["name"].to_numpy()[rows[rows != NONE]]
    return pl.Series(names)
