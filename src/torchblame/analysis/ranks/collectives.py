"""Finds each rank's collectives, and how long it waited in them for the others.

A collective ends on all of its group, and a transfer on both of its ranks, at about the same
moment. So the rank that came last spent the least time in it, and whatever another rank spent
beyond that was waiting. Only durations are compared, so the hosts' clocks need not agree.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.device.join import join_kernels, name_matches
from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Intervals, at, cut, subtract, union
from torchblame.analysis.model.stacks import gather
from torchblame.analysis.model.stages import Linked
from torchblame.analysis.ranks.channels import DESCRIPTION, TRANSFER, with_channels
from torchblame.store.schema import NONE, KernelKind

# These backends' spans last until the collective is done; NCCL's cover only the launch.
_HOST_SPAN = r"^(gloo|mpi|ucc):"
# A sender doesn't wait for its receivers, so these say nothing about the clocks.
_ONE_SIDED = rf"(?i)broadcast|^{TRANSFER}$|:(gather|scatter|reduce)\w*$"
_SHORTEST_STALL_NS = 20_000

MATCH = ["repeat", "step", "channel", "name", "order"]


@dataclass(frozen=True)
class Collectives:
    """One process's, in its recorded steps."""

    # step, channel, name, start_ns, end_ns and `DESCRIPTION`; once `joined`, also order, among
    # the step's like calls
    calls: pl.DataFrame
    # Where one ran and the rank computed nothing: start_ns, end_ns, and the host's phase, file
    # and line. DDP's first buckets wait for a slow rank while backward goes on, which costs
    # nothing yet.
    stalls: pl.DataFrame
    on_device: bool


def find_collectives(linked: Linked, has_device_comm: bool) -> Collectives:
    calls, work = _on_device(linked) if has_device_comm else _on_host(linked)
    calls = calls.filter("recorded", pl.col("step") != NONE).sort("start_ns")
    if calls.height:
        calls = with_channels(linked, calls, has_device_comm)
    else:
        calls = calls.with_columns(
            pl.lit(None, kind).alias(name)
            for name, kind in {"channel": pl.String, **DESCRIPTION}.items()
        )
    calls = calls.with_columns(step=linked.steps["step"].gather(calls["step"]))
    calls = calls.select("step", "channel", "name", "start_ns", "end_ns", *DESCRIPTION)
    calls = calls.sort("start_ns")
    idle = subtract(union(intervals_of(calls)), union(intervals_of(work)))
    idle = idle.pick(idle.length >= _SHORTEST_STALL_NS)
    middle = pl.DataFrame({"time_ns": idle.start + idle.length // 2})
    places = linked.with_lines(_on_loop(linked, middle)).select("phase", "file", "line")
    stalls = places.with_columns(start_ns=idle.start, end_ns=idle.end)
    return Collectives(calls, stalls, has_device_comm)


def joined(windows: list[Collectives]) -> Collectives:
    on_device = any(window.on_device for window in windows)
    windows = [window for window in windows if window.on_device == on_device]
    calls = pl.concat(window.calls for window in windows).sort("start_ns", maintain_order=True)
    stalls = pl.concat(window.stalls for window in windows).sort("start_ns")
    order = pl.int_range(pl.len()).over("step", "channel", "name")
    return Collectives(calls.with_columns(order=order), stalls, on_device)


def _on_device(linked: Linked) -> tuple[pl.DataFrame, pl.DataFrame]:
    kernels = linked.once(join_kernels).filter(pl.col("activity") == KernelKind.KERNEL)
    calls = kernels.filter("comm", pl.col("launch_ns").is_not_null())
    # A kernel's name goes on with its algorithm and arguments, which may differ between ranks.
    short = pl.col("name").str.extract(r"^([nr]ccl\w*?Kernel_[A-Za-z]+)")
    calls = calls.with_columns(linked.text(calls["name"])).with_columns(
        name=pl.coalesce(short, "name"), issued_ns="launch_ns"
    )
    return calls, kernels.filter(~pl.col("comm"))


def _on_host(linked: Linked) -> tuple[pl.DataFrame, pl.DataFrame]:
    def named(rows: pl.DataFrame, pattern: str) -> pl.DataFrame:
        rows = rows.filter(name_matches(linked, pattern))
        return rows.select("name", "start_ns", end_ns=pl.col("start_ns") + pl.col("dur_ns"))

    calls = named(linked.table("spans"), _HOST_SPAN)
    calls = calls.with_columns(linked.text(calls["name"]), time_ns="start_ns", issued_ns="start_ns")
    ops = (
        linked.ops.filter(pl.col("thread") == linked.loop_thread)
        if calls.height
        else linked.ops.clear()
    )
    # Backward's nodes and c10d's operators are not work, as they can wait themselves. An
    # operator on a DTensor may have such a wait inside it.
    work = subtract(*(union(intervals_of(named(ops, kind))) for kind in ("^aten::", "c10d")))
    return _on_loop(linked, calls), pl.DataFrame({"start_ns": work.start, "end_ns": work.end})


def _on_loop(linked: Linked, times: pl.DataFrame) -> pl.DataFrame:
    return linked.locate(times.with_columns(thread=pl.lit(linked.loop_thread, pl.Int64)))


def intervals_of(rows: pl.DataFrame) -> Intervals:
    return Intervals(ints(rows, "start_ns"), ints(rows, "end_ns"))


def seen_steps(collectives: pl.DataFrame) -> tuple[pl.DataFrame, float]:
    """The calls with a channel, in the steps where every rank knows most of its channels; and how
    many steps each of those stands for. The flight recorder may have lost the others' groups."""
    step = ["repeat", "step"]
    blind = pl.col("channel").is_null().mean().over("process", *step) > 0.5
    seen = collectives.with_columns(blind=blind).filter(~pl.col("blind").any().over(step))
    all_steps, known_steps = (rows.select(step).unique().height for rows in (collectives, seen))
    return seen.drop_nulls("channel").drop("blind"), all_steps / max(known_steps, 1)


def match(collectives: pl.DataFrame) -> pl.DataFrame:
    """Keep the collectives that several processes share, and add `wait_ns`.

    `collectives` are all processes', with `process` and `repeat`, which counts a rank's earlier
    passes through the same step number (a restart). Where ranks made different numbers of a
    collective in a step, there is no telling which belong together.
    """
    kind = MATCH[:-1]
    duration = pl.col("end_ns") - pl.col("start_ns")
    return (
        collectives.with_columns(calls=pl.len().over("process", *kind))
        .filter(pl.col("calls").n_unique().over(kind) == 1, pl.len().over(MATCH) > 1)
        .with_columns(wait_ns=duration - duration.min().over(MATCH))
    )


def clock_offsets(matched: pl.DataFrame, epoch_offsets: list[int]) -> list[int]:
    """What to add to each process's times so that collectives end together, in Unix time.

    The first process in each collective is the reference. With none shared, the wall clock holds.
    """
    shifts = (
        matched.filter(~pl.col("name").str.contains(_ONE_SIDED))
        .sort("process")
        .select(
            "process",
            reference=pl.col("process").first().over(MATCH),
            shift=pl.col("end_ns").first().over(MATCH) - pl.col("end_ns"),
        )
        .filter(pl.col("reference") == pl.col("reference").min().over("process"))
        # A middle element, as a float's median of nanoseconds would be rounded.
        .group_by("process", "reference", maintain_order=True)
        .agg(pl.col("shift").sort().get(pl.len() // 2))
    )
    offsets = list(epoch_offsets)
    for process, reference, shift in shifts.iter_rows():
        offsets[process] = offsets[reference] + shift
    return offsets


def waiting(matched: pl.DataFrame, own: Collectives) -> pl.DataFrame:
    """One process's waits for others: the `MATCH` columns, `rank`, `wait_ms`, `stall_ms`, and
    the `phase`, `file` and `line` in which its host stood.

    A GPU's kernel waits even while others compute; a host's thread only with nothing else to do.
    """
    # Collectives overlap, and a moment of waiting counts once: for the first that covers it.
    waits = (
        matched.sort("start_ns")
        .with_columns(end_ns=pl.col("start_ns") + pl.col("wait_ns"))
        .with_columns(start_ns=pl.max_horizontal("start_ns", pl.col("end_ns").cum_max().shift()))
        .filter(pl.col("end_ns") > pl.col("start_ns"))
    )
    stalls = intervals_of(own.stalls)
    pieces = cut(intervals_of(waits), stalls.edges())
    stall, length_ms = stalls.covering(pieces.start), pieces.length / 1e6
    stall_ms = np.where(stall >= 0, length_ms, 0.0)
    found = waits[intervals_of(waits).covering(pieces.start)].with_columns(
        *gather(own.stalls.select("file", "line"), np.where(own.on_device, NONE, stall)),
        phase=at(ints(own.stalls, "phase"), stall),
        wait_ms=length_ms if own.on_device else stall_ms,
        stall_ms=stall_ms,
    )
    # A step with no wait is a measured zero.
    return pl.concat([found, matched], how="diagonal_relaxed")


def connected_ranks(matched: pl.DataFrame) -> list[set[int]]:
    """The sets of ranks that can hold each other up, directly or through others."""
    sets: list[set[int]] = []
    for members in matched.group_by("channel").agg(pl.col("rank").unique())["rank"].to_list():
        ranks = set(members)
        linked = [known for known in sets if known & ranks]
        sets = [known for known in sets if not known & ranks] + [ranks.union(*linked)]
    return sorted(sets, key=min)
